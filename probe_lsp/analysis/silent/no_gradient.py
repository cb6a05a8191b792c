"""no-gradient: a parameter that an optimizer is waiting to train, and that no backward pass has ever reached."""

from collections.abc import Hashable, Iterator

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent.cuts import Cut, Cuts, Kind
from probe_lsp.analysis.silent.intent import is_a_copy, is_frozen_by_no_grad, spare_parts
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.analysis.silent.program_text import is_on_a_schedule
from probe_lsp.analysis.silent.signs import Rule, Sign, as_meant, names_of, spoken, verb
from probe_lsp.analysis.silent.wiring import holder_of_another_model, is_orphan
from probe_lsp.trace.records import Step

# These pick among branches, and leave zeros for those that were not picked.
_SELECTS = operators.family("cat stack") | operators.family(
    "mul where gather getitem setitem masked_fill index_add index_put scatter scatter_add einsum matmul max topk"
)
_REASONS_AND_REMEDIES: dict[Kind, tuple[str, str]] = {
    "checkpoint": (
        "a reentrant checkpoint passes none on when no input of it requires one",
        "pass use_reentrant=False",
    ),
    "detached": ("{op} cuts the path to the loss", "keep the tensor attached; {freeze}"),
    "discrete": (
        "{op} has no derivative",
        "use a differentiable form, such as a softmax or a straight-through estimator",
    ),
    "drawn": ("a sample drawn by {op} has no derivative", "use rsample(), or put the sample's log_prob into the loss"),
    "no_grad": ("this call runs under no_grad or inference_mode", "move the call out of no_grad; {freeze}"),
    "zero": (
        "the gradient through {op} is exactly 0",
        "use a differentiable form, and start only one factor of a product at zero",
    ),
    "dropped": (
        "the result of this call does not reach the loss",
        "add its result to the loss as a tensor, not through item(), numpy() or torch.tensor(); {freeze}",
    ),
    "unused": ("no call on the way to the loss was seen to use {it}", "use {it} in forward, or remove {it}; {freeze}"),
}


class NoGradient(Rule):
    survives_a_fault = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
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
                self.served.add(each.key)
            elif stats.trainable and each.key not in self.served and each.weight.updater is not None:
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
        self.served |= fed
        self._starved = [each for each in self._starved if each.key not in fed]
        return self._signs(self._look)

    def _signs(self, look: Look) -> Iterator[Sign]:
        if not self._starved:
            return
        finder, idle = Cuts(look), self._idle_branches(look)
        mistaken = holder_of_another_model(look)
        starved = (each for each in self._starved if each.weight.updater != mistaken and not _was_replaced(look, each))
        cuts = [(each, finder.of(each)) for each in starved]
        self._immaterial.update(each.key for each, cut in cuts if cut is None and each.node is not None)
        unused = [each for each, cut in cuts if cut and cut.kind in ("unused", "dropped")]
        spare = {each.key for each in spare_parts(look, self.context, unused)}
        groups: dict[tuple[Kind, int | None, bool], list[tuple[Trained, Cut]]] = {}
        for each, cut in cuts:
            if cut is None or each.key in self._immaterial:
                continue
            is_passed_over = cut.kind in ("unused", "dropped") or (cut.kind == "zero" and self._selects(look, cut))
            if not (is_passed_over and each.weight.name.startswith(idle)):
                site = None if cut.common is None else look.layout.nodes[cut.common].site
                is_notable = each.key in spare or self._is_notable(look, each, cut)
                groups.setdefault((cut.kind, site, is_notable), []).append((each, cut))
        for key, members in groups.items():
            weights, (kind, _, is_notable) = [each for each, _ in members], key
            is_frozen = kind == "no_grad" and is_frozen_by_no_grad(look, self.context, weights)
            is_meant = is_notable or is_frozen or is_a_copy(look, self.context, weights)
            sign = self._sign(look, weights, members[-1][1])
            sign.key, sign.severity = key, "info" if is_meant else "warning"
            yield sign

    @staticmethod
    def _selects(look: Look, cut: Cut) -> bool:
        return cut.node is not None and look.layout.ops[cut.node] in _SELECTS

    def _is_notable(self, look: Look, each: Trained, cut: Cut) -> bool:
        """Whether it is likely to be meant: a library's own doing, a frozen part, or a loss term with no weight."""
        if cut.kind == "checkpoint":
            return False
        site = each.weight.site
        if cut.node is not None:
            site = look.layout.nodes[cut.node].site
            if cut.kind == "zero" and _switches_a_term_off(look, cut.node):
                return True
            if cut.kind in ("detached", "no_grad", "dropped") and is_on_a_schedule(self.context, site):
                return True
        return self.context.is_in_a_library(site) or look.is_set_aside(each.weight)

    def _idle_branches(self, look: Look) -> tuple[str, ...]:
        """The names' prefixes for experts and heads that wait their turn beside others that have had one."""
        branches: dict[str, list[Trained]] = {}
        for each in look.trained:
            for path in each.paths:
                branches.setdefault(path, []).append(each)
        fed = {path for path, members in branches.items() if any(each.key in self.served for each in members)}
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

    def _sign(self, look: Look, weights: list[Trained], cut: Cut) -> Sign:
        first = weights[0].weight
        op = None if cut.node is None else look.layout.ops[cut.node]
        words = {"op": op, "it": verb(weights, "it", "them"), "freeze": as_meant(weights)}
        why, remedy = (each.format_map(words) for each in _REASONS_AND_REMEDIES[cut.kind])
        what = f"no gradient has reached {names_of(weights)}: {why}"
        sign = Sign("no-gradient", first.site, what, remedy, "backward", module=first.module or None, op=op)
        sign.waiting = weights
        if cut.node is not None:
            sign.site = look.layout.nodes[cut.node].site
            sign.related = self.context.related(first.site, f"{spoken(first.name)} is made here")
        elif first.site is None and first.updater is not None:
            sign.site = look.updaters[first.updater].built
        sign.since, sign.patient, sign.is_structural = self._since[weights[0].key], True, cut.kind != "zero"
        return sign


def _was_replaced(look: Look, each: Trained) -> bool:
    """Its successor is the one to judge: it is left out of the optimizer, or it is set by hand."""
    successors = (other for other in look.trained if other.weight.updater is None)
    return is_orphan(each) and any(
        other.stats.gradient > 0 or other.weight.shape == each.weight.shape for other in successors
    )


def _switches_a_term_off(look: Look, node: int) -> bool:
    """A product with a plain 0, outside any model or with no layer after it."""
    layout = look.layout
    factors = (each for each in layout.inputs[node] if layout.size(each) == 1 and each not in look.weight_at)
    has_a_zero = 0.0 in layout.numbers(node) or any(look.values[each].peak == 0 for each in factors)
    return has_a_zero and (not layout.nodes[node].module or node not in layout.before_layers)
