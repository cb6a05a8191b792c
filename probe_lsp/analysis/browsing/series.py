"""Values over the steps, in bounded memory however long the run.

Here and in the rest of this package NaN stands for a value that is not known, and an infinity for one that was not
finite, so that `fmin` and `fmax` pass over the first and hand on the second.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
MOST_CELLS = 1 << 17
FEWEST_POINTS = 32


class Points(NamedTuple):
    """A row for each stretch of steps and a column for each channel: its finite range, and whether it held others."""

    steps: Floats
    low: Floats
    high: Floats
    bad: NDArray[np.bool_]

    @classmethod
    def of(cls, steps: Floats, values: Floats) -> Points:
        bad = np.isinf(values)
        finite = np.where(bad, np.nan, values)
        return cls(steps, finite, finite, bad)

    def rows(self, chosen: slice | Indexes) -> Points:
        return Points(self.steps[chosen], self.low[chosen], self.high[chosen], self.bad[chosen])

    def channel(self, index: int) -> Points:
        """Empty if there is no such channel."""
        one = Points(
            self.steps, self.low[:, index : index + 1], self.high[:, index : index + 1], self.bad[:, index : index + 1]
        )
        return one if one.low.size else NO_POINTS

    def known(self) -> Points:
        return self.rows(np.flatnonzero((self.bad | ~np.isnan(self.low)).any(axis=1)))

    def merged(self, keys: Floats) -> Points:
        """One point for each stretch of equal keys."""
        if not len(keys):
            return self
        starts = np.flatnonzero(np.diff(keys, prepend=np.nan) != 0)
        low, high = np.fmin.reduceat(self.low, starts), np.fmax.reduceat(self.high, starts)
        return Points(self.steps[starts], low, high, np.logical_or.reduceat(self.bad, starts))

    def before(self, step: float) -> Points:
        """The last point up to a step, if there is one."""
        end = int(np.searchsorted(self.steps, step, "right"))
        return self.rows(slice(max(end - 1, 0), end))

    def sampled(self, first: float, last: float, columns: int) -> Points:
        """At most a point for each column, which stands in place of its step.

        The nearest point on either side is kept too, in a column out of range.
        """
        start, end = np.searchsorted(self.steps, first, "left"), np.searchsorted(self.steps, last, "right")
        inside = self.rows(slice(max(int(start) - 1, 0), int(end) + 1))
        keys = np.floor((inside.steps - first) * ((columns - 1) / max(last - first, 1)) + 0.5)
        keys = np.where(inside.steps < first, np.minimum(keys, -1), keys)
        keys = np.where(inside.steps > last, np.maximum(keys, columns), keys)
        return inside._replace(steps=keys).merged(keys)

    def worst(self, is_low: bool) -> Floats:
        return np.where(self.bad, np.inf, self.low if is_low else self.high)

    def grid(self, first: float, last: float, columns: int, is_low: bool) -> Floats:
        """The worst value for each column and channel. A point lasts until the next."""
        sampled = self.sampled(first, last, columns)
        values = np.concatenate([np.full((1, self.low.shape[1]), np.nan), sampled.worst(is_low)])
        return values[np.searchsorted(sampled.steps, np.arange(columns), "right")]


NO_POINTS = Points.of(np.empty(0), np.empty((0, 1)))


class Series:
    """When it is full, older neighbours are merged. Extremes and values that were not finite are never lost."""

    def __init__(self) -> None:
        self._parts: list[Points] = []
        self._count = 0
        self._steps_in_a_point = 1.0

    def add(self, steps: Sequence[float], values: Floats) -> None:
        """`values` has a row for each step. Channels may be added at any time."""
        # A damaged trace may go back in time.
        earliest = self._parts[-1].steps[-1] if self._parts else 0.0
        self._parts.append(Points.of(np.maximum.accumulate(np.maximum(np.array(steps, float), earliest)), values))
        self._count += len(steps)
        if self._count > (most := max(FEWEST_POINTS, MOST_CELLS // values.shape[1])):
            self._thin(most)

    @property
    def points(self) -> Points:
        if len(self._parts) > 1:
            self._parts = [_joined(self._parts)]
        return self._parts[0] if self._parts else NO_POINTS

    def _thin(self, most: int) -> None:
        points, recent = self.points, most // 4
        older = points.rows(slice(-recent))
        while np.count_nonzero(np.diff(older.steps // self._steps_in_a_point)) >= most // 2:
            self._steps_in_a_point *= 2
        self._parts = [older.merged(older.steps // self._steps_in_a_point), points.rows(slice(-recent, None))]
        self._count = len(self.points.steps)


def _joined(parts: list[Points]) -> Points:
    steps = np.concatenate([part.steps for part in parts])
    shape = len(steps), max(part.low.shape[1] for part in parts)
    whole, start = Points(steps, np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, bool)), 0
    for part in parts:
        area = slice(start, start := start + len(part.steps)), slice(part.low.shape[1])
        whole.low[area], whole.high[area], whole.bad[area] = part.low, part.high, part.bad
    return whole
