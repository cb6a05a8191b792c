"""Weights that do not train, in the shapes that programs give to those that are not meant to."""

import math
import re
from collections.abc import Iterable

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent import program_text
from probe_lsp.analysis.silent.look import Context, Look, Trained

# A backbone is at least so many times the size of what is trained on it.
_TIMES_THE_TRAINED = 4
_LOSSES_WITH_A_TARGET = operators.family(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div cross_entropy binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
_DIFFERENCES = operators.family("sub mse_loss l1_loss smooth_l1_loss huber_loss kl_div cosine_similarity")
_INDEX = re.compile(r"\.\d+")


def left_out_on_purpose(look: Look, context: Context, left_out: list[Trained]) -> list[Trained]:
    """Of the weights that no optimizer holds: a backbone, a teacher, or a model whose input is being optimised."""
    trained = _trained(look)
    if not trained or not left_out:
        return []
    if not any(each.weight.slot or each.weight.module for each in trained):
        return [each for each in left_out if each.weight.slot]
    targets = _makers_of_targets(look, trained)
    meant: list[Trained] = []
    for model in {each.weight.slot[0] for each in left_out if each.weight.slot}:
        still, moving = _of_model(model, left_out), _of_model(model, trained)
        is_teacher = not moving and any(each.node in targets for each in still.values())
        # Nobody trains only the first layers under a fixed head.
        is_backbone = min(still) < max(moving, default=0) and len(still) >= len(moving)
        is_backbone = is_backbone and _dwarfs(still.values(), moving.values())
        if is_teacher or is_backbone or is_a_copy(look, context, list(still.values())):
            meant += still.values()
    return meant


def is_a_copy(look: Look, context: Context, weights: list[Trained]) -> bool:
    """A target or reference network, which began with the values of one that trains. A stack of clones is none."""
    trained = {each.key for each in _trained(look)}
    matrices = [each for each in weights if len(each.weight.shape) > 1 and each.stats.weight > 0]
    return bool(matrices) and all(
        any(twin.key in trained and _part(twin) != _part(each) for twin in context.roster.twins_of(each))
        for each in matrices
    )


def is_frozen_by_no_grad(look: Look, context: Context, weights: list[Trained]) -> bool:
    """A backbone or a target network that a `with` block names. A decorator or an outer block is easy to overlook."""
    trained = _trained(look)
    is_backbone = len(weights) > len(trained) and _dwarfs(weights, trained)
    after = look.layout.downstream(_nodes(weights))
    if not is_backbone and any(not after.isdisjoint(look.layout.consumers(each)) for each in _nodes(trained)):
        return False
    names = program_text.called_without_gradients(context)
    return all(not names.isdisjoint(each.weight.module.split(".")) for each in weights)


def spare_parts(look: Look, context: Context, unused: list[Trained]) -> list[Trained]:
    """Of the weights that nothing calls, or whose result nothing reads: those that leave no gap in the model."""
    keys = {each.key for each in unused}
    others = (each for each in look.trained if each.key not in keys)
    used = [each for each in others if each.node is not None or each.stats.gradient > 0]
    widths = {each.weight.shape[0] for each in used if len(each.weight.shape) > 1}
    in_use = {path for each in used for path in each.paths}
    parts: dict[str, list[Trained]] = {}
    for each in unused:
        parts.setdefault(next((path for path in each.paths if path not in in_use), ""), []).append(each)
    kept = program_text.kept_for_other_paths(context) if parts else set()
    roles = {_role(context, path) for path in in_use}
    spare = []
    for path, members in parts.items():
        after = look.layout.downstream(_nodes(members))
        # A number made from it is a loss or a score, which is no use without training.
        if any(not look.layout.nodes[node].shape and not look.has_gradient(node) for node in after - _nodes(members)):
            continue
        module, _, name = path.rpartition(".")
        is_kept = not after and name in kept
        is_left_by_its_layer = name == "bias" and f"{module}.weight".lstrip(".") in in_use
        is_second_output = not after.isdisjoint(look.layout.graph.outputs) and _has_trained_fellows(look, members[0])
        trunk = (look.layout.source(each) for node in after for each in look.layout.inputs[node])
        is_a_head = (not after or any(map(look.has_gradient, trunk))) and _has_its_own_width(context, members, widths)
        # As where the last block's second stream has nowhere to go.
        is_used_by_other_blocks = bool(module) and _role(context, path) in roles
        if is_kept or is_used_by_other_blocks or is_left_by_its_layer or is_second_output or is_a_head:
            spare += members
    return spare


def _role(context: Context, path: str) -> tuple[str, str]:
    module, _, name = path.rpartition(".")
    return context.classes.get(module, module), name


def _has_its_own_width(context: Context, part: list[Trained], widths: set[int]) -> bool:
    """Its output is not as wide as its input or any used layer's."""
    matrices = [each.weight for each in part if len(each.weight.shape) > 1]
    if not matrices or not context.classes.get(matrices[-1].module, "").startswith(("Linear", "Conv")):
        return False
    return matrices[-1].shape[0] not in widths | {matrices[0].shape[1]}


def _has_trained_fellows(look: Look, each: Trained) -> bool:
    return each.weight.slot is not None and bool(_of_model(each.weight.slot[0], _trained(look)))


def _part(each: Trained) -> tuple[int | None, str]:
    """Its model, and its name without the positions in lists."""
    return each.weight.slot and each.weight.slot[0], _INDEX.sub("", f".{each.weight.name}")


def _trained(look: Look) -> list[Trained]:
    return [each for each in look.trained if each.weight.updater is not None and each.stats.gradient > 0]


def _nodes(weights: list[Trained]) -> set[int]:
    return {each.node for each in weights if each.node is not None}


def _of_model(model: int, weights: list[Trained]) -> dict[int, Trained]:
    """By their positions in it."""
    return {slot[1]: each for each in weights if (slot := each.weight.slot) and slot[0] == model}


def _dwarfs(still: Iterable[Trained], moving: Iterable[Trained]) -> bool:
    large, small = (sum(math.prod(each.weight.shape) for each in weights) for weights in (still, moving))
    return large >= _TIMES_THE_TRAINED * small


def _makers_of_targets(look: Look, trained: list[Trained]) -> set[int]:
    """All that goes into what a loss compares the trained layers' result with, where nothing that is trained does."""
    layout = look.layout
    learnt = layout.downstream(_nodes(trained))
    arguments = {each for node in layout.with_op(_LOSSES_WITH_A_TARGET) for each in layout.inputs[node][1:2]}
    for node in learnt.intersection(layout.with_op(_DIFFERENCES)) - layout.before_layers:
        if len({layout.nodes[each].shape for each in layout.inputs[node]}) == 1:
            arguments.update(layout.inputs[node])
    return layout.upstream(arguments - learnt)
