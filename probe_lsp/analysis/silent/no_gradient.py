"""no-gradient: a parameter that an optimizer is waiting to train, and that no backward pass has ever reached."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent.intent import is_frozen_by_no_grad, spare_heads
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.analysis.silent.signs import Rule, Sign, names_of
from probe_lsp.analysis.silent.wiring import is_orphan
from probe_lsp.trace.records import Step

_DETACHES = operators.family("detach data")
# These pick among branches, and leave zeros for those that were not picked.
_SELECTS = operators.family("cat stack") | operators.family(
    "mul where gather getitem setitem masked_fill index_add index_put scatter scatter_add einsum matmul max topk"
)
_FREEZE = "; if it is meant to stay as it is, call requires_grad_(False) on it"
_REMEDIES = {
    "checkpoint": "pass use_reentrant=False",
    "detached": f"keep the tensor attached{_FREEZE}",
    "discrete": "use a differentiable form, such as a softmax or a straight-through estimator",
    "no_grad": f"move the call out of no_grad{_FREEZE}",
    "zero": "use a differentiable form, and start only one factor of a product at zero",
    "dropped": f"add its result to the loss as a tensor, not through item(), numpy() or torch.tensor(){_FREEZE}",
    "unused": f"use it in forward, or remove it{_FREEZE}",
}


class _Cut(NamedTuple):
    """Why no gradient comes, the node to show, and the node that is common to the weights with the same cause."""

    kind: str
    node: int | None = None
    common: int | None = None


class NoGradient(Rule):
    survives_a_fault = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._fed: set[Hashable] = set()
        # The loss does not depend on these, as on a bias that cancels in a difference.
        self._immaterial: set[Hashable] = set()
        self._starved: list[Trained] = []
        self._look: Look | None = None
        self._since: dict[Hashable, int] = {}

    def look(self, look: Look) -> Iterator[Sign] | None:
        if not look.trained:
            return None
        self._starved = []
        for each in look.trained:
            stats = each.stats
            # What moves without any gradient is an average, or is set by hand.
            if stats.gradient > 0 or stats.applied > 0 or (each.has_moved and stats.gradient != 0):
                self._fed.add(each.key)
            elif stats.trainable and each.key not in self._fed and each.weight.updater is not None:
                self._since.setdefault(each.key, look.step)
                if look.updaters[each.weight.updater].stepped is not None:
                    self._starved.append(each)
        self._look = look if self._starved else None
        return self._signs(look)

    def step(self, step: Step) -> Iterator[Sign] | None:
        if self._look is None:
            return None
        norms = {key: packed.numbers() for key, packed in step.gradient_norms}
        slots = ((each, each.weight.slot) for each in self._starved if each.weight.slot)
        fed = {each.key for each, slot in slots if slot and any(norms.get(slot[0], ())[slot[1] : slot[1] + 1])}
        if not fed:
            return None
        self._fed |= fed
        self._starved = [each for each in self._starved if each.key not in fed]
        return self._signs(self._look)

    def _signs(self, look: Look) -> Iterator[Sign]:
        if not self._starved:
            return
        onward = _ways_to_a_gradient(look)
        idle = self._idle_branches(look)
        is_replaced = any(each.weight.updater is None and each.stats.gradient > 0 for each in look.trained)
        groups: dict[tuple[str, int | None, bool], list[tuple[Trained, _Cut]]] = {}
        spare = {each.key for each in spare_heads(look, self.context, [e for e in self._starved if e.node is None])}
        for each in self._starved:
            cut = _cut_of(look, each, onward)
            if cut is None and each.node is not None:
                self._immaterial.add(each.key)
            if cut is None or each.key in self._immaterial or (is_replaced and is_orphan(each)):
                continue
            is_passed_over = cut.kind in ("unused", "dropped") or (cut.kind == "zero" and self._selects(look, cut))
            if not (is_passed_over and each.weight.name.startswith(idle)):
                site = None if cut.common is None else look.layout.nodes[cut.common].site
                is_notable = self._is_notable(look, each, cut) or (cut.kind == "unused" and each.key in spare)
                groups.setdefault((cut.kind, site, is_notable), []).append((each, cut))
        for key, members in groups.items():
            weights, (kind, _, is_notable) = [each for each, _ in members], key
            is_meant = is_notable or (kind == "no_grad" and is_frozen_by_no_grad(look, self.context, weights))
            sign = self._sign(look, weights, members[-1][1])
            sign.key, sign.severity = key, "info" if is_meant else "warning"
            yield sign

    @staticmethod
    def _selects(look: Look, cut: _Cut) -> bool:
        return cut.node is not None and look.layout.ops[cut.node] in _SELECTS

    def _is_notable(self, look: Look, each: Trained, cut: _Cut) -> bool:
        """Whether it is likely to be meant: a library's own doing, a frozen part, or a loss term with no weight."""
        if cut.kind == "checkpoint":
            return False
        node = None if cut.node is None else look.layout.nodes[cut.node]
        is_switched_off = cut.kind == "zero" and node is not None and not node.module and 0.0 in node.inputs[1:]
        site = node.site if node else each.weight.site
        return is_switched_off or self.context.is_in_a_library(site) or look.is_set_aside(each.weight)

    def _idle_branches(self, look: Look) -> tuple[str, ...]:
        """The names' prefixes for experts and heads that wait their turn beside others that have had one."""
        branches: dict[str, list[Trained]] = {}
        for each in look.trained:
            for path in each.paths:
                branches.setdefault(path, []).append(each)
        fed = {path for path, members in branches.items() if any(each.key in self._fed for each in members)}
        shapes = {
            path: frozenset((each.weight.name.removeprefix(path), each.weight.shape) for each in members)
            for path, members in branches.items()
        }
        fed_shapes = {shapes[path] for path in fed}
        idle = []
        for path in branches.keys() - fed:
            parent, _, name = path.rpartition(".")
            is_member = name.isdecimal() or self.context.classes.get(parent, "").endswith("Dict")
            # Such as the layer that nn.TransformerEncoder makes its copies from.
            is_twin = shapes[path] in fed_shapes and any(suffix.count(".") > 1 for suffix, _ in shapes[path])
            if is_twin or (is_member and (parent in fed or not parent)):
                idle += [each.weight.name for each in branches[path]]
        return tuple(idle)

    def _sign(self, look: Look, weights: list[Trained], cut: _Cut) -> Sign:
        first = weights[0].weight
        op = None if cut.node is None else look.layout.ops[cut.node]
        why = {
            "checkpoint": "a reentrant checkpoint passes none on when no input of it requires one",
            "detached": f"{op} cuts the path to the loss",
            "discrete": f"{op} has no derivative",
            "no_grad": "this call runs under no_grad or inference_mode",
            "zero": f"the gradient through {op} is exactly 0",
            "dropped": "the result of this call does not reach the loss",
            "unused": "no call on the way to the loss was seen to use it",
        }[cut.kind]
        what = f"no gradient has ever reached {names_of(weights)}: {why}"
        sign = Sign(
            "no-gradient", first.site, what, _REMEDIES[cut.kind], "backward", module=first.module or None, op=op
        )
        if cut.node is not None:
            sign.site = look.layout.nodes[cut.node].site
            sign.related = self.context.related(first.site, f"{first.name} is made here")
        elif first.site is None and first.updater is not None:
            sign.site = look.updaters[first.updater].built
        sign.since, sign.patient, sign.is_structural = self._since[weights[0].key], True, cut.kind != "zero"
        return sign


def _ways_to_a_gradient(look: Look) -> dict[int, int]:
    """For each node without a gradient other than 0, its next on a way to one that has."""
    onward: dict[int, int] = {}
    for node in reversed(range(len(look.layout.nodes))):
        if node in onward or look.gradients[node].norm > 0:
            for each in look.layout.inputs[node]:
                if not look.gradients[each].norm > 0:
                    onward[each] = node
    return onward


def _cut_of(look: Look, each: Trained, onward: dict[int, int]) -> _Cut | None:
    layout = look.layout
    if each.node is None:
        if each.stats.gradient == 0:
            return None
        # The calls inside it are not seen.
        cut_off = (node for node in layout.with_op(["checkpoint"]) if not look.has_gradient(node))
        checkpoint = next(cut_off, None)
        return _Cut("unused") if checkpoint is None else _Cut("checkpoint", checkpoint, checkpoint)
    path = [each.node]
    while path[-1] in onward:
        path.append(onward[path[-1]])
    if len(path) == 1:
        while layout.users[path[-1]]:
            path.append(layout.users[path[-1]][-1])
        layers = [node for node in path if node in layout.layers] or path
        if look.has_gradient(layers[0]):
            return None
        detach = next((node for node in path if layout.ops[node] in _DETACHES), None)
        return _Cut("dropped", layers[-1], path[-1]) if detach is None else _Cut("detached", detach, detach)
    for node in path[1:-1]:
        if layout.ops[node] in _DETACHES:
            return _Cut("detached", node, node)
        if "float" not in layout.nodes[node].dtype and "complex" not in layout.nodes[node].dtype:
            return _Cut("discrete", node, node)
    if each.stats.gradient != 0:
        layers = [node for node in path[:-1] if node in layout.layers] or path[1:]
        # A derivative of the output, as in a physics loss, passes through the last layer and leaves out its bias.
        return None if look.has_gradient(layers[0]) else _Cut("no_grad", layers[-1], path[-1])
    # A gradient that reaches the layer and still sums to 0 is in the mathematics, as for a critic's last bias.
    zeros = [node for node in path if look.has_gradient(node) and not look.gradients[node].norm > 0]
    return _Cut("zero", path[-1], path[-1]) if zeros else None
