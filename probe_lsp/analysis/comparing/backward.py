"""A step's gradients, once its forward pass is known to agree."""

import math
from typing import NamedTuple

from probe_lsp.analysis.comparing.distance import Seen, distance, relative
from probe_lsp.analysis.comparing.forward import FLOOR, FLOOR_AFTER_ROUNDING, GAIN, ROUNDINGS, Forward
from probe_lsp.analysis.comparing.names import in_both
from probe_lsp.analysis.comparing.outline import place_of
from probe_lsp.analysis.comparing.telling import Teller, by_how_much, side_by_side, some_of
from probe_lsp.analysis.comparing.trails import Taken
from probe_lsp.analysis.deep_flow import OPAQUE, PARAMETER
from probe_lsp.analysis.operators import only_rearranges
from probe_lsp.analysis.phrases import number
from probe_lsp.trace.records import Finding, Site

# Once rounding has touched the forward pass, a ReLU that tips changes a gradient by far more than it changed the value.
ALLOWED_AFTER_ROUNDING = 0.3
# A gradient this far below the largest may be all rounding, as that of a bias before a normalisation is.
NEGLIGIBLE = 1e-3
_BACKWARD = "look for a detach, a hook, a custom backward or a factor on the loss"


class _User(NamedTuple):
    site: Site | None
    op: str
    module: str
    is_changed: bool
    is_alone: bool


def differing_gradients(reference: Taken, target: Taken, allowed: float) -> dict[str, tuple[float, float]]:
    norms = in_both(reference.gradient_norms, target.gradient_norms)
    least = NEGLIGIBLE * max((each for pair in norms.values() for each in pair if each < math.inf), default=0.0)
    return {
        name: pair
        for name, pair in norms.items()
        # A dump has 0 for a gradient that it left out.
        if relative(*pair) > allowed and not max(pair) < least and (all(pair) or not _has_a_dump(reference, target))
    }


def _has_a_dump(reference: Taken, target: Taken) -> bool:
    return reference.trail.is_imported or target.trail.is_imported


class Backward:
    def __init__(self, forward: Forward, is_exact: bool) -> None:
        """`is_exact` says that all was the same bit for bit so far."""
        self._forward, self._alignment, self._is_exact = forward, forward.alignment, is_exact
        self._reference, self._target = forward.reference, forward.target
        is_same_program = len(self._alignment.theirs) == len(self._target.nodes) == len(self._reference.nodes)
        self.allowed = max(FLOOR_AFTER_ROUNDING, GAIN * forward.coarsest) if is_exact else ALLOWED_AFTER_ROUNDING
        if is_exact and is_same_program and not _has_a_dump(self._reference, self._target):
            self.allowed = max(FLOOR, ROUNDINGS * forward.coarsest)
        self.allowed = max(self.allowed, ROUNDINGS * forward.worst)

    def error(self, node: int) -> float:
        """NaN if either has no gradient."""
        return distance(*self._gradients(node))

    def finding(self, teller: Teller) -> Finding | None:
        weights = differing_gradients(self._reference, self._target, self.allowed)
        if not self._is_exact and (
            self._forward.has_tipped() or len(weights) < max(2, len(self._target.gradient_norms) / 4)
        ):
            # A few small gradients are easily upset.
            return None
        nodes = [node for node in sorted(self._alignment.theirs, reverse=True) if self._differs(node)]
        measured = (node for node in sorted(self._alignment.theirs) if not math.isnan(self.error(node)))
        has_norms = self._reference.gradient_norms and self._target.gradient_norms
        if not weights and not (nodes and not has_norms and nodes[-1] == next(measured, None)):
            return None
        notes = [f"it changes the gradients of {some_of([*weights])}"] if weights else []
        differing = set(nodes)
        for node in nodes:
            is_cut = math.isnan(self.error(node)) and self._user_to_blame(node, teller).is_changed
            if is_cut or self._lasts(node, differing):
                return self._node_finding(node, teller, notes)
        return self._weight_finding(weights, teller, notes if len(weights) > 1 else []) if weights else None

    def _weight_finding(self, weights: dict[str, tuple[float, float]], teller: Teller, notes: list[str]) -> Finding:
        """No call's gradient differs, so it is the last step into the weight, or what came after."""
        name, (before, after) = next(reversed(weights.items()))
        what = f"the gradient of {name} has a norm of {number(after)}, and {number(before)} in the reference"
        if not after or not before:
            what = f"{name} gets a gradient only in {'the reference' if before else 'this run'}"
        remedy = (
            "look for a frozen weight, a hook on it, gradients that are not cleared, or another rank's part in them"
        )
        site = None
        if known := in_both(self._reference.updates, self._target.updates).get(name):
            (_, theirs), (weight, ours) = known
            site = self._target.trail.site(weight.site)
            if theirs.stale != ours.stale:
                what += f": {'this run' if ours.stale else 'the reference'} had not cleared the last step's"
                site = self._target.updater_site(weight)
            elif ours.node in self._alignment.theirs:
                user = self._user_to_blame(int(ours.node), teller)
                if user.is_changed:
                    return teller.tell(
                        "compare-call", user.site, what, _BACKWARD, phase="backward", notes=notes, op=user.op
                    )
        return teller.tell(
            "compare-call", site, what, remedy, phase="backward", notes=notes, exact=False, by_any_edit=True
        )

    def _gradients(self, node: int) -> tuple[Seen, Seen]:
        theirs = self._alignment.theirs[node]
        one, other = self._reference.nodes[theirs], self._target.nodes[node]
        return (
            Seen(one.dtype, one.shape, self._reference.gradients[theirs]),
            Seen(other.dtype, other.shape, self._target.gradients[node]),
        )

    def _differs(self, node: int) -> bool:
        if self._forward.verdicts[node].differs:
            return False
        before, after = self._gradients(node)
        has = before.stats.nan == before.stats.nan, after.stats.nan == after.stats.nan
        if has[0] != has[1]:
            # Cut off from the loss on one side. A rearrangement's gradient is not always measured.
            ours, theirs = self._alignment.target, self._alignment.reference
            ops = ours.ops[node], theirs.ops[self._alignment.theirs[node]]
            return (
                ours.is_call(node)
                and not any(map(only_rearranges, ops))
                and not _has_a_dump(self._reference, self._target)
            )
        return distance(before, after) > self.allowed

    def _lasts(self, node: int, differing: set[int]) -> bool:
        """Whether the difference goes on backwards. One that a rewritten formula makes ends with the formula."""
        alignment, seen, pending = self._alignment, {node}, [node]
        while pending:
            inputs = alignment.upstream(pending.pop()).pairs
            if not inputs or any(alignment.target.ops[each] == PARAMETER for each in inputs):
                return True
            new = {each for each in inputs if each in differing or math.isnan(self.error(each))} - seen
            new = {each for each in new if alignment.target.is_learnt[each] or each in differing}
            seen |= new
            pending += new
        return False

    def _node_finding(self, node: int, teller: Teller, notes: list[str]) -> Finding:
        user, (before, after), error = self._user_to_blame(node, teller), self._gradients(node), self.error(node)
        what = f"the forward pass agrees, and the gradient that flows back from {user.op} differs {by_how_much(error)}"
        if math.isnan(error):
            side = "the reference" if math.isnan(after.stats.nan) else "this run"
            what = f"the forward pass agrees, and a gradient flows back from {user.op} only in {side}"
        return teller.tell(
            "compare-call",
            user.site,
            what,
            _BACKWARD,
            phase="backward",
            notes=side_by_side(before, after) + notes,
            op=user.op,
            module=user.module or None,
            exact=user.is_alone,
        )

    def _user_to_blame(self, node: int, teller: Teller) -> _User:
        """A tensor's gradient is made by the calls that use it."""
        alignment = self._alignment
        ours, theirs, users = alignment.target, alignment.reference, alignment.target.users[node]
        new = [each for each in users if each not in alignment.theirs]
        gone = [each for each in theirs.users[alignment.theirs[node]] if each not in alignment.ours]
        edited = [each for each in users if teller.edited.is_edited(place_of(self._target.site(each)))]
        if gone and not edited and not new:
            site = teller.edited.carried_over(self._reference.site(gone[0]))
            return _User(
                site, theirs.ops[gone[0]].removeprefix(OPAQUE), theirs.nodes[gone[0]].module, True, len(gone) == 1
            )
        # A custom function is the likeliest to have a derivative of its own.
        likeliest = edited or new or [each for each in users if ours.ops[each].startswith(OPAQUE)] or users or [node]
        user = likeliest[-1]
        op, module = ours.ops[user].removeprefix(OPAQUE), ours.nodes[user].module
        return _User(self._target.site(user), op, module, bool(edited or new), len(likeliest) == 1)
