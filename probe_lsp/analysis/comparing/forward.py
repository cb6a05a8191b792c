"""A step's forward pass: each pair's error, and how much of it its dtypes and its inputs' errors explain."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from probe_lsp.analysis.comparing.alignment import Alignment, Upstream
from probe_lsp.analysis.comparing.arguments import changed_arguments
from probe_lsp.analysis.comparing.distance import BITS_ONLY, FLOAT32, distance, is_masked, roundoff
from probe_lsp.analysis.comparing.trails import Stored, Taken
from probe_lsp.analysis.deep_flow import DATA, OPAQUE, PARAMETER
from probe_lsp.analysis.operators import UNINITIALISED

# How much a call may magnify its inputs' error. Statistics alone show less of that error than spots do.
GAIN, GAIN_WITHOUT_SPOTS = 16, 64
ROUNDINGS = 4
# A call whose inside was not seen may be a whole model.
CALLS_IN_A_WHOLE = 64
# No conditioning explains more than this, unless the inputs were nearly as far apart.
LARGEST_EXPLAINED = 0.25
# Errors below these are never blamed: after equal inputs, after inputs that rounding has touched, in an edited call.
FLOOR, FLOOR_AFTER_ROUNDING, FLOOR_IF_EDITED = 1e-4, 1e-3, 256 * FLOAT32
# Spots may miss an error that sits in a few elements, so part of the inputs' is always assumed to be left.
MEMORY = 0.7
# An error that comes from a difference must not pass for rounding, or it would excuse all that follows.
SHARE_THAT_TINGES = 0.25
_PRODUCTS = ("linear", "matmul", "einsum", "tensordot", "addmv", "addbmm")
# Under autocast these may take and give float32, and round to less inside.
_COMPOSITES = ("lstm", "gru", "rnn", "bilinear", "attention", "cdist", "matrix_", "multi_dot")
_FILLS = ("copy", "fill", "zero", "normal", "uniform")
_SUMS = ("add", "sub", "sum", "mean")
_STEPPED = ("round", "floor", "ceil", "trunc", "sign", "floor_divide", "remainder", "fmod", "frac", "bernoulli")


class Exact(NamedTuple):
    """The error between two saved tensors, and more about it in words."""

    error: float
    words: str


Measure = Callable[[Stored, Stored], Exact | None]


@dataclass(frozen=True)
class Conditions:
    """What is known before the step is looked at."""

    # The error that earlier steps may have left in weights and other state; 0 while they were the same bit for bit.
    carried: float = 0.0
    # The roundoff of a float32 matrix product, and that of the coarsest dtype that a call may use inside.
    product_roundoff: float = FLOAT32
    hidden_roundoff: float = FLOAT32
    # Whether the weights are known to agree, but for these.
    weights_agree: bool = False
    differing_weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    measure: Measure | None = None
    # The error of earlier inference calls, whose outputs may come back as data: in generation, sampling or a rollout.
    fed_back: float = 0.0


@dataclass(slots=True)
class Verdict:
    """`error` is NaN if it is not known. `given` and `left` are the explained errors of the inputs and the result."""

    error: float
    allowed: float
    given: float
    left: float
    differs: bool = False
    is_origin: bool = False
    # It draws on a pair that differs, and has kept much of that error, though no more than is allowed.
    is_tinged: bool = False
    # Arguments that are not the reference's, in words.
    arguments: str = ""
    exact: Exact | None = None

    @property
    def is_explained(self) -> bool:
        return not (self.differs or self.is_tinged)


class Forward:
    def __init__(self, reference: Taken, target: Taken, alignment: Alignment, conditions: Conditions) -> None:
        self.reference, self.target, self.alignment, self._conditions = reference, target, alignment, conditions
        self._theirs, self._ours = alignment.reference, alignment.target
        self.has_a_dump = self._theirs.is_imported or self._ours.is_imported
        # By the target's node.
        self.verdicts: dict[int, Verdict] = {}
        self._ambient, self._matmul_roundoff = max(conditions.carried, conditions.fed_back), conditions.product_roundoff
        for node in sorted(alignment.theirs):
            self.verdicts[node] = self._judge(node, alignment.theirs[node])

    @cached_property
    def coarsest(self) -> float:
        """The roundoff of the coarsest dtype in the step."""
        dtypes = {node.dtype for node in (*self._theirs.nodes, *self._ours.nodes)}
        return max(self._conditions.hidden_roundoff, *map(roundoff, dtypes))

    @cached_property
    def worst(self) -> float:
        """The largest explained error of a call that the step's results depend on."""
        verdicts = (
            self.verdicts[each] for each in self.consequential & self.verdicts.keys() if self._ours.is_call(each)
        )
        return max((each.error for each in verdicts if each.is_explained and each.error < math.inf), default=0.0)

    @cached_property
    def results(self) -> set[int]:
        """The pairs that an error must reach to count: what models return, and the losses."""
        ours, theirs = self._ours, self._theirs
        found = {*ours.outputs, *ours.losses, *map(self.alignment.ours.get, (*theirs.outputs, *theirs.losses))}
        results = {node for node in self.verdicts if node in found}
        if not results or self.has_a_dump:
            calls = [node for node in self.verdicts if ours.is_call(node) and roundoff(ours.nodes[node].dtype)]
            # Where the record breaks off, a rewritten call may be only half done.
            calls = [node for node in calls if self.has_a_dump or not self.is_edited(node)]
            results.update(calls[-1:], [node for node in calls if ours.nodes[node].shape][-1:])
        return results

    def first_inexact(self) -> int | None:
        errors = ((node, each.error) for node, each in self.verdicts.items() if each.is_explained)
        return next(
            (node for node, error in errors if 0 < error <= LARGEST_EXPLAINED and node in self.consequential), None
        )

    def has_tipped(self) -> bool:
        """Whether rounding changed a choice that the results depend on, such as a router's."""
        return any(
            each.differs and node in self.consequential and self.is_choice(node) for node, each in self.verdicts.items()
        )

    def has_equal_inputs(self, node: int) -> bool:
        return all(self.verdicts[each].error == 0 for each in self.alignment.upstream(node).pairs)

    def is_choice(self, node: int) -> bool:
        """Whether the least error in its inputs may give another result, as in an argmax or a comparison."""
        is_discrete = not roundoff(self._ours.nodes[node].dtype) or self._ours.ops[node] in _STEPPED
        return is_discrete and self._ours.is_call(node) and self.verdicts[node].given > 0

    def may_have_tipped_its_data(self) -> bool:
        """Whether earlier outputs were far enough apart to lead to another token or action."""
        return self._conditions.fed_back > FLOOR and not self.target.step.training

    def _is_known_weight(self, node: int) -> bool:
        """Whether it is one of the weights or buffers that differed from the start."""
        module, shape = self._ours.nodes[node].module, self._ours.nodes[node].shape
        inside = f"{module}." if self._ours.modules[node] else ""
        weights = self._conditions.differing_weights.items()
        is_held = self._ours.ops[node] == PARAMETER or (bool(module) and not self._ours.is_call(node))
        return is_held and any(each == shape and name.startswith(inside) for name, each in weights)

    def is_edited(self, node: int) -> bool:
        theirs = self.alignment.theirs[node]
        is_alike = (
            self._ours.is_imported == self._theirs.is_imported and self._ours.ops[node] == self._theirs.ops[theirs]
        )
        return is_alike and self._ours.expressions[node] != self._theirs.expressions[theirs]

    @cached_property
    def consequential(self) -> set[int]:
        """The target's nodes that the results depend on, on either side."""
        theirs = self._theirs.ancestors([self.alignment.theirs[each] for each in self.results])
        paired = self.alignment.ours
        return self._ours.ancestors([*self.results]) | {paired[each] for each in theirs if each in paired}

    def _judge(self, node: int, theirs: int) -> Verdict:
        error, exact = self._error(node, theirs)
        upstream, op = self.alignment.upstream(node), self._ours.ops[node]
        inputs = [self.verdicts[each] for each in upstream.pairs if each in self.verdicts]
        given = max([each.left for each in inputs], default=0.0)
        is_weight = PARAMETER in (op, self._theirs.ops[theirs])
        if is_weight:
            inputs, given = [], self._conditions.carried
        elif op == DATA and roundoff(self._ours.nodes[node].dtype):
            given = max(given, self._ambient)
        elif upstream.reference or upstream.target or op.startswith(OPAQUE):
            given = max(given, self._unseen_error(node, upstream))
        if error and self._ours.numbers(node) != self._theirs.numbers(theirs):
            # A number may have been read from any tensor so far.
            given = max(given, self._ambient)
        if self._conditions.differing_weights and any(map(self._is_known_weight, (node, *upstream.target))):
            return Verdict(error, 0.0, given, given, differs=True)
        if error < FLOOR_IF_EDITED and op in ("linear", f"{OPAQUE}Linear") and self.has_a_dump:
            # A dump does not say whether it was made with TF32, but this shows that it was not.
            self._matmul_roundoff = FLOAT32
        if error == 0:
            return Verdict(0.0, 0.0, given, given if is_weight or not roundoff(self._ours.nodes[node].dtype) else 0.0)
        unit = self._roundoff(node, theirs, upstream)
        verdict = Verdict(error, self._allowance(node, theirs, upstream, given, unit), given, given, exact=exact)
        follows = not all(each.is_explained for each in inputs)
        if error != error:
            verdict.differs = follows
            return verdict
        if self._ours.is_call(node):
            verdict.arguments = changed_arguments(self, node, verdict)
            if not given and self.is_edited(node):
                verdict.allowed = min(verdict.allowed, max(FLOOR_IF_EDITED, ROUNDINGS * unit))
        verdict.differs = error > verdict.allowed or bool(verdict.arguments)
        if is_weight and (given or self._conditions.weights_agree) and verdict.differs:
            # Drift, or else another weight in this place, for which the call that takes it is to blame.
            verdict.differs, verdict.left = False, min(error, 1.0) if given else 0.0
        elif verdict.differs:
            verdict.is_origin, verdict.left = not follows, max(given, unit)
        elif follows and error > SHARE_THAT_TINGES * verdict.allowed:
            verdict.is_tinged, verdict.left = True, max(given, unit)
        else:
            verdict.left = max(min(error, 1.0), MEMORY * given)
            if self._ours.is_call(node) and self._ours.nodes[node].shape:
                self._ambient = max(self._ambient, verdict.left)
        return verdict

    def _error(self, node: int, theirs: int) -> tuple[float, Exact | None]:
        one, other = self.reference.values[theirs], self.target.values[node]
        error = distance(one, other)
        their_detail, our_detail = self.reference.details.get(theirs), self.target.details.get(node)
        if not their_detail or not our_detail:
            return error, None
        if their_detail.checksum is not None and our_detail.checksum is not None and one.dtype == other.dtype:
            if their_detail.checksum == our_detail.checksum:
                return 0.0, None
            error = error if error > 0 else BITS_ONLY
        measure = self._conditions.measure
        if measure and their_detail.stored and our_detail.stored and not is_masked(one.stats):
            exact = measure(their_detail.stored, our_detail.stored)
            return (exact.error, exact) if exact else (error, None)
        return error, None

    def _unseen_error(self, node: int, upstream: Upstream) -> float:
        """Of the weights that only one side shows, and of memory that was never set."""
        ops = {self._ours.ops[node], *(self._ours.ops[each] for each in upstream.target)}
        ops.update(self._theirs.ops[each] for each in upstream.reference)
        if not UNINITIALISED.isdisjoint(ops) and self._ours.ops[node] not in _FILLS:
            return 1.0
        return self._conditions.carried * any(op in (PARAMETER, DATA) or op.startswith(OPAQUE) for op in ops)

    def _roundoff(self, node: int, theirs: int, upstream: Upstream) -> float:
        """That of the coarsest dtype on the way here."""
        unit = 0.0
        for side, own, last in ((self._ours, upstream.target, node), (self._theirs, upstream.reference, theirs)):
            for each in (*own, last):
                op = side.ops[each]
                unit = max(unit, *(roundoff(side.nodes[n].dtype) for n in (each, *side.inputs[each])))
                if op.startswith(_COMPOSITES) or (op.startswith(OPAQUE) and not side.is_imported):
                    unit = max(unit, self.coarsest)
                elif "conv" in op.lower():
                    unit = max(unit, self._conditions.product_roundoff)
                elif op.startswith((*_PRODUCTS, OPAQUE)):
                    unit = max(unit, self._matmul_roundoff)
        return unit

    def _allowance(self, node: int, theirs: int, upstream: Upstream, given: float, unit: float) -> float:
        one, other, op = self.reference.values[theirs], self.target.values[node], self._ours.ops[node]
        if given >= 1:
            return math.inf
        if not roundoff(one.dtype) and not roundoff(other.dtype):
            return 0.0
        calls = 1 + max(len(upstream.reference), len(upstream.target))
        if any(
            side.ops[n].startswith(OPAQUE) and not side.is_imported
            for side, n in ((self._ours, node), (self._theirs, theirs))
        ):
            calls = max(calls, CALLS_IN_A_WHOLE)
        gain = GAIN if one.spots and other.spots else GAIN_WITHOUT_SPOTS
        floor = min(max(FLOOR, 1000 * given), FLOOR_AFTER_ROUNDING)
        allowed = max(floor, (gain * given + ROUNDINGS * unit) * math.sqrt(calls))
        if op in _SUMS or not other.shape:
            allowed = max(allowed, (gain * given + ROUNDINGS * unit) * self._cancellation(node))
        # A scalar near zero, such as a critic's loss, may be all cancellation and still be sound.
        return min(allowed, max(LARGEST_EXPLAINED, ROUNDINGS * max(given, unit))) if other.shape else allowed

    def _cancellation(self, node: int) -> float:
        """How much larger the terms were than their sum."""
        values = self.target.values
        terms = [values[each] for each in self._ours.inputs[node] if not is_masked(values[each].stats)]
        size = max((each.rms for each in terms), default=0.0)
        if self._ours.ops[node] == "sum" and terms and terms[0].stats.norm > 0:
            size = terms[0].stats.norm / math.sqrt(max(1, math.prod(values[node].shape)))
        return size / max(values[node].rms, size * FLOAT32) if size else 1.0
