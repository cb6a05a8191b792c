"""Weights that do not train, in the shapes that programs give to those that are not meant to."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.trace.records import Source

# A backbone is at least so many times the size of what is trained on it.
_TIMES_THE_TRAINED = 4
_LOSSES_WITH_A_TARGET = operators.family(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div cross_entropy binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
_WITHOUT_GRADIENTS = re.compile(r"\s*with .*\b(no_grad|inference_mode)\(")
_METHOD_CALL = re.compile(r"\.(\w+)\(")


def left_out_on_purpose(look: Look, left_out: list[Trained]) -> list[Trained]:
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
        if not moving:
            meant += still.values() if any(each.node in targets for each in still.values()) else ()
        # Nobody trains only the first layers under a fixed head.
        elif min(still) < max(moving) and len(still) >= len(moving) and _dwarfs(still.values(), moving.values()):
            meant += still.values()
    return meant


def is_frozen_by_no_grad(look: Look, context: Context, weights: list[Trained]) -> bool:
    """A backbone or a target network that a `with` block names. A decorator or an outer block is easy to overlook."""
    trained = _trained(look)
    is_backbone = len(weights) > len(trained) and _dwarfs(weights, trained)
    after = _downstream(look, weights)
    if not is_backbone and any(not after.isdisjoint(look.layout.consumers(each)) for each in _nodes(trained)):
        return False
    names = {name for source in context.sources.values() for name in _called_without_gradients(source)}
    return all(not names.isdisjoint(each.weight.module.split(".")) for each in weights)


def spare_heads(look: Look, context: Context, unused: list[Trained]) -> list[Trained]:
    """Parts whose output is not as wide as their input or any used layer's, so that the path has no gap for them."""
    used = [each for each in look.trained if each.node is not None or each.stats.gradient > 0]
    widths = {each.weight.shape[0] for each in used if len(each.weight.shape) > 1}
    in_use = {path for each in used for path in each.paths}
    parts: dict[str | None, list[Trained]] = {}
    for each in unused:
        parts.setdefault(next((path for path in each.paths if path not in in_use), None), []).append(each)
    spare = []
    for members in parts.values():
        matrices = [each.weight for each in members if len(each.weight.shape) > 1]
        ends_in_a_layer = matrices and context.classes.get(matrices[-1].module, "").startswith(("Linear", "Conv"))
        if ends_in_a_layer and matrices[-1].shape[0] not in widths | {matrices[0].shape[1]}:
            spare += members
    return spare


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


def _downstream(look: Look, weights: list[Trained]) -> set[int]:
    found = _nodes(weights)
    for node, inputs in enumerate(look.layout.inputs):
        if not found.isdisjoint(inputs):
            found.add(node)
    return found


def _makers_of_targets(look: Look, trained: list[Trained]) -> set[int]:
    """All that goes into a loss function's second argument, where nothing that is trained does."""
    layout = look.layout
    arguments = {each for node in layout.with_op(_LOSSES_WITH_A_TARGET) for each in layout.inputs[node][1:2]}
    found = arguments - _downstream(look, trained)
    for node in reversed(range(len(layout.nodes))):
        if node in found:
            found.update(layout.inputs[node])
    return found


@lru_cache(maxsize=256)
def _called_without_gradients(source: Source) -> frozenset[str]:
    return frozenset(name for line in _lines_under_no_grad(source.lines()) for name in _METHOD_CALL.findall(line))


def _lines_under_no_grad(lines: Sequence[str]) -> Iterator[str]:
    block = math.inf
    for line in filter(str.strip, lines):
        if (indent := len(line) - len(line.lstrip())) <= block:
            block = indent if _WITHOUT_GRADIENTS.match(line) else math.inf
        if indent >= block:
            yield line
