"""The statistics that can be browsed, for each call and each branch. A leading axis takes many steps at once."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from probe_lsp.analysis.browsing.branches import Branches, RollUp
from probe_lsp.analysis.browsing.placement import Placement, size_of
from probe_lsp.analysis.browsing.series import Floats
from probe_lsp.analysis.history import Result
from probe_lsp.analysis.reasons import LARGEST
from probe_lsp.trace.records import Deep, Step, Weight, Weights
from probe_lsp.trace.stats import COLUMNS, Packed, UpdateStats

_MIN, _MAX, _MEAN, _NORM, _NAN, _INF, _NEGINF, _ZERO = range(COLUMNS)
_WEIGHT, _UPDATE = map(UpdateStats._fields.index, ("weight", "update"))
# Of a dtype's largest number: `finfo.min`, with any scores added to it.
SHARE_THAT_IS_A_MASK = 0.99
# The sets of parameters that got gradients in a step: each one's id and size.
Sets = tuple[tuple[int, int], ...]


class Statistic(Enum):
    GRADIENT_NORM = "gradient norm"
    RMS = "root mean square"
    PEAK = "largest value"
    GRADIENT_PEAK = "largest gradient"
    UPDATE_RATIO = "update ratio"
    HEADROOM = "bits of headroom"
    ZEROS = "share of zeros"

    @property
    def is_worst_when_low(self) -> bool:
        return self is Statistic.HEADROOM

    @property
    def is_of_weights(self) -> bool:
        """For a branch, that is."""
        return self in (Statistic.GRADIENT_NORM, Statistic.UPDATE_RATIO)


def table_of(packed: Sequence[Packed], rows: int, columns: int = COLUMNS) -> Floats:
    """Steps by rows by columns, cut or filled with NaN to that size. It is float32 unless a step needs more."""
    tables = [
        np.frombuffer(each.data, "<f8" if each.wide else "<f4", len(each.data) // (8 if each.wide else 4))
        for each in packed
    ]
    size = rows * columns
    whole = [each if len(each) == size else np.append(each[:size], [np.nan] * (size - len(each))) for each in tables]
    return (whole[0] if len(whole) == 1 else np.concatenate(whole)).reshape(len(whole), rows, columns)


def scale_of(step: Step | None) -> float:
    return step.loss_scale if step and step.loss_scale and 0 < step.loss_scale < np.inf else 1.0


class CallMeasures:
    """From tables of steps by calls. -Inf alone does not make a value bad, since attention masks are full of it."""

    def __init__(
        self, values: Floats, gradients: Floats, sizes: Floats, largest: Floats, scales: Sequence[float]
    ) -> None:
        self._values, self._gradients, self._sizes, self._largest = values, gradients, sizes, largest
        self._scales = np.array(scales)[:, None]
        self.bad_values = (values[..., _NAN] > 0) | (values[..., _INF] > 0)
        self.bad_gradients = (gradients[..., _NAN] > 0) | (gradients[..., _INF] > 0) | (gradients[..., _NEGINF] > 0)
        self._of_calls: dict[Statistic, Floats] = {}

    def of_calls(self, statistic: Statistic) -> Floats:
        if statistic not in self._of_calls:
            with np.errstate(all="ignore"):
                self._of_calls[statistic] = self._measure(statistic)
        return self._of_calls[statistic]

    def _measure(self, statistic: Statistic) -> Floats:
        values = self._values
        match statistic:
            case Statistic.GRADIENT_NORM:
                return np.where(self.bad_gradients, np.inf, self._gradients[..., _NORM] / self._scales)
            case Statistic.GRADIENT_PEAK:
                return np.where(self.bad_gradients, np.inf, _peak(self._gradients) / self._scales)
            case Statistic.RMS:
                return np.where(self.bad_values, np.inf, values[..., _NORM] / np.sqrt(self._sizes))
            case Statistic.PEAK:
                return np.where(self.bad_values, np.inf, _peak(values))
            case Statistic.ZEROS:
                return np.where(self.bad_values, np.inf, values[..., _ZERO] / self._sizes)
            case Statistic.HEADROOM:
                bits = np.log2(self._largest) - np.log2(_peak(values))
                return np.where(self.bad_values, -np.inf, np.where(np.isfinite(bits), bits, np.nan))
        return np.full(values.shape[:-1], np.nan)


class Measures(CallMeasures):
    """Of deep steps that have one graph."""

    def __init__(self, placement: Placement, deeps: Sequence[Deep], scales: Sequence[float]) -> None:
        values = table_of([deep.values for deep in deeps], len(placement.nodes))
        gradients = table_of([deep.gradients for deep in deeps], len(placement.nodes))
        super().__init__(values, gradients, placement.sizes, placement.largest, scales)
        self._placement = placement
        self.bad_values &= ~placement.is_uninitialised

    def of_branches(self, statistic: Statistic) -> Floats:
        """Of a branch's output, or else the worst of all its calls."""
        placement, calls = self._placement, self.of_calls(statistic)
        if statistic in (Statistic.RMS, Statistic.ZEROS) and placement.nodes:
            return np.where(placement.output < 0, np.nan, calls[..., placement.output])
        worst = np.fmin if statistic.is_worst_when_low else np.fmax
        counts = placement.is_activation
        if statistic in (Statistic.PEAK, Statistic.HEADROOM):
            is_masked = self._values[..., _MIN] <= -SHARE_THAT_IS_A_MASK * placement.largest
            counts = counts & (self.bad_values | ~is_masked)
        return placement.roll_up.reduce(worst, np.where(counts, calls, np.nan))


def measure_results(statistic: Statistic, results: Sequence[Result], scales: Sequence[float]) -> Floats:
    """Of one call, with a row for each step."""
    values, gradients = (
        np.array(rows, float).reshape(-1, 1, COLUMNS)
        for rows in ([r.value for r in results], [r.gradient for r in results])
    )
    sizes = np.array([size_of(each.node.shape) for each in results])[:, None]
    largest = np.array([LARGEST.get(each.node.dtype, np.nan) for each in results])[:, None]
    return CallMeasures(values, gradients, sizes, largest, scales).of_calls(statistic)


def _peak(table: Floats) -> Floats:
    peak: Floats = np.maximum(-table[..., _MIN], table[..., _MAX], dtype=float)
    return peak


class WeightMeasures:
    """Gradient norms and update ratios over each branch's parameters."""

    def __init__(self, branches: Branches) -> None:
        self._branches = branches
        self._by_parameter: dict[Sets, RollUp] = {}
        self._by_weight: dict[int, RollUp] = {}

    def gradient_norms(self, steps: Sequence[Step]) -> tuple[Floats, Floats]:
        """The whole norm and each branch's, without the loss scale, for steps that have one `sets_of`."""
        sets = sets_of(steps[0])
        if sets not in self._by_parameter:
            owners = [self._branches.owners.get(key, {}).get(n, 0) for key, count in sets for n in range(count)]
            self._by_parameter = {sets: RollUp(self._branches, owners)}
        tables = [
            table_of([step.gradient_norms[index][1] for step in steps], count, 1)[..., 0]
            for index, (_, count) in enumerate(sets)
        ]
        scales = np.array([scale_of(step) for step in steps])[:, None]
        with np.errstate(all="ignore"):
            squares = np.square(np.concatenate([np.empty((len(steps), 0)), *tables], axis=1) / scales)
            squares[np.isnan(squares)] = np.inf
            whole = np.sqrt(squares.sum(axis=1, keepdims=True)) if sets else np.full_like(scales, np.nan)
            return whole, np.sqrt(self._by_parameter[sets].reduce(np.add, squares))

    def update_ratios(self, weights: Weights, rows: Sequence[Packed]) -> Floats:
        if weights.id not in self._by_weight:
            self._by_weight[weights.id] = RollUp(self._branches, list(map(self._owner, weights.weights)))
        table, roll_up = table_of(rows, len(weights.weights), len(UpdateStats._fields)), self._by_weight[weights.id]
        with np.errstate(all="ignore"):
            sizes, updates = (np.square(table[..., column], dtype=float) for column in (_WEIGHT, _UPDATE))
            is_known = np.isfinite(sizes + updates)
            sizes, updates = (roll_up.reduce(np.add, np.where(is_known, each, 0)) for each in (sizes, updates))
            return np.where(sizes > 0, np.sqrt(updates / sizes), np.nan)

    def _owner(self, weight: Weight) -> int:
        owners = self._branches.owners.get(weight.slot[0], {}) if weight.slot else {}
        return owners.get(weight.slot[1] if weight.slot else -1, self._branches.at(weight.module).index)


def sets_of(step: Step) -> Sets:
    return tuple([(key, len(norms.data) // (8 if norms.wide else 4)) for key, norms in step.gradient_norms])
