"""Line plots in braille, which has two by four dots to a character."""

import math
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from probe_lsp.analysis.browsing.series import Floats, Points
from probe_lsp.analysis.phrases import number
from probe_tui.lines import BAD, FAINT, Line, Span, figure, heading, joined

# The width of the labels on the left, with the axis.
MARGIN = 11
LABEL_SPACING = 10
NOT_FINITE: Span = ("!", BAD)
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_BLANK = 0x2800


class Axis(NamedTuple):
    """What runs from left to right: its range, where the cursor is, and the signs that stand on it."""

    first: int
    last: int
    cursor: int | None
    marks: Mapping[int, Span]

    def column(self, place: float, columns: int) -> int:
        """Counted in dots, as `Points.sampled` does."""
        return int((place - self.first) * (2 * columns - 1) / max(self.last - self.first, 1) + 0.5) // 2

    def place(self, column: int, columns: int) -> int:
        return self.first + round(min(max(column / max(columns - 1, 1), 0), 1) * (self.last - self.first))

    def line(self, columns: int) -> Line:
        cells = [("─", FAINT)] * columns
        signs = [*([] if self.cursor is None else [(self.cursor, ("┴", "bold"))]), *self.marks.items()]
        for place, sign in signs:
            if self.first <= place <= self.last and columns > 0:
                cells[self.column(place, columns)] = sign
        return runs(cells)

    def labels(self, columns: int) -> str:
        least = max((self.last - self.first) * LABEL_SPACING / columns, 1)
        stride = next(n for each in (1, 2, 5, 10) if (n := each * 10 ** int(math.log10(least))) >= least)
        text = ""
        for place in range(-(-self.first // stride) * stride, self.last + 1, stride):
            label = f"{place:,}"
            start = max(0, min(self.column(place, columns) - len(label) // 2, columns - len(label)))
            text = text.ljust(start) + label if start >= len(text) + bool(text) else text
        return text


def runs(cells: Iterable[Span]) -> Line:
    """Fewer spans are quicker to draw."""
    return [("".join([text for text, _ in group]), style) for style, group in groupby(cells, lambda cell: cell[1])]


def suits_log(values: Floats, ratio: float = 100) -> bool:
    positive = values[values > 0]
    return len(positive) > 0 and not (values < 0).any() and bool(positive.max() / ratio > positive.min())


def plot(
    title: Line, points: Points, axis: Axis, width: int, height: int, is_log: bool | None, colour: str = "blue"
) -> list[Line]:
    """With a heading above and an axis below. Unless it is told, it chooses the scale by the values."""
    columns, rows = max(width - MARGIN - 1, 1), max(height - 2, 1)
    low, high, is_bad = _by_dot(points.sampled(axis.first, axis.last, 2 * columns), 2 * columns)
    both = np.concatenate([low, high])
    is_log = bool((both > 0).any()) and (suits_log(both) if is_log is None else is_log)
    labels = [""] * rows
    grid = np.full((rows, columns), _BLANK)
    if not np.isnan(both).all():
        least = both[both > 0].min() if is_log else np.nanmin(both)
        # Halved, so that no difference of two overflows.
        low, high = (np.log(np.maximum(each, least)) if is_log else each / 2 for each in (low, high))
        bottom, top = np.nanmin(low), np.nanmax(high)
        grid += _dots(low, high, bottom, top, rows)
        for row in {0, rows // 2 * (rows > 4), rows - 1} if top > bottom else {rows // 2}:
            value = top - (top - bottom) * (row / max(rows - 1, 1))
            labels[row] = number(float(np.exp(value)) if is_log else 2 * float(value))
    lines = [heading([*title, (" (log)" * is_log, FAINT)], width, _reading(points, axis))]
    bad_columns = np.flatnonzero(is_bad.reshape(-1, 2).any(axis=1)).tolist()
    cursor = (
        axis.column(axis.cursor, columns)
        if axis.cursor is not None and axis.first <= axis.cursor <= axis.last
        else None
    )
    for row, codes in enumerate(grid.tolist()):
        cells = [(" " if code == _BLANK else chr(code), colour) for code in codes]
        if cursor is not None:
            cells[cursor] = ("│", FAINT) if codes[cursor] == _BLANK else (cells[cursor][0], "bold")
        for column in bad_columns if row == 0 else ():
            cells[column] = NOT_FINITE
        lines.append([(f"{labels[row]:>{MARGIN - 2}} {'┤' if labels[row] else '│'}", FAINT), *runs(cells)])
    return [*lines, [(" " * (MARGIN - 1) + "└", FAINT), *axis.line(columns)]]


def axis_labels(name: str, axis: Axis, width: int) -> Line:
    return [(f"{name:>{MARGIN - 2}}  {axis.labels(max(width - MARGIN - 1, 1))}", FAINT)]


def _reading(points: Points, axis: Axis) -> Line:
    wanted = axis.last if axis.cursor is None else axis.cursor
    point = points.before(wanted)
    if not len(point.steps):
        return [] if len(points.steps) else [("not recorded", FAINT)]
    low, high = float(point.low[0, 0]), float(point.high[0, 0])
    value = (
        figure(np.inf)
        if point.bad[0, 0]
        else joined([figure(low, "bold"), figure(high, "bold") * (high > low)], ("…", ""))
    )
    return [*value, (f" at {point.steps[0]:,.0f}" * bool(point.steps[0] != wanted), FAINT)]


def _by_dot(points: Points, count: int) -> tuple[Floats, Floats, Floats]:
    """The range in each column of dots, with straight lines between points, and whether it held NaN or Inf."""
    places, dots = points.steps, np.arange(count)
    if not len(places):
        return np.full(count, np.nan), np.full(count, np.nan), np.zeros(count)
    ends = [np.interp(dots, places, each[:, 0] / 2, np.nan, np.nan) * 2 for each in (points.low, points.high)]
    inside = (places >= 0) & (places < count)
    low, high = (ends[0] / 2 + ends[1] / 2 for _ in ends)
    low[places[inside].astype(int)], high[places[inside].astype(int)] = points.low[inside, 0], points.high[inside, 0]
    return low, high, np.interp(dots, places, points.bad[:, 0], 0, 0) == 1


def _dots(low: Floats, high: Floats, bottom: float, top: float, rows: int) -> Floats:
    tallest = 4 * rows - 1
    upper, lower = (
        np.round((top - each) / (top - bottom) * tallest) if top > bottom else each * 0 + 2 * rows
        for each in (high, low)
    )
    # Each column reaches over to the one before it, so that a leap leaves no gap.
    upper[1:], lower[1:] = np.fmin(upper[1:], lower[:-1] + 1), np.fmax(lower[1:], upper[:-1] - 1)
    heights = np.arange(4 * rows)[:, None]
    is_set = (heights >= upper) & (heights <= lower) & ~np.isnan(low)
    codes: Floats = (is_set.reshape(rows, 4, -1, 2) * _DOTS[:, None, :]).sum(axis=(1, 3))
    return codes
