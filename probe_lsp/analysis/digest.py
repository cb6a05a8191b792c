"""Many tensors and many steps in a few characters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from probe_lsp.analysis.history import Result
from probe_lsp.analysis.reasons import LARGEST
from probe_lsp.trace.stats import UNMEASURED, Stats

_BARS = "▁▂▃▄▅▆▇█"
NOT_FINITE = "!"


class Digest(NamedTuple):
    """The results of all evaluations of an expression in a step, taken as one tensor."""

    kind: str
    dtype: str
    elements: int
    value: Stats
    gradient: Stats


def digest(results: Sequence[Result]) -> Digest:
    nodes = [each.node for each in results]
    shapes = [node.shape for node in nodes if len(node.shape) == len(nodes[-1].shape)]
    sizes = ", ".join(str(sizes[0]) if len(set(sizes)) == 1 else "*" for sizes in zip(*shapes, strict=True))
    counts = [math.prod(node.shape) for node in nodes]
    return Digest(
        f"{nodes[-1].dtype}[{sizes}]",
        nodes[-1].dtype,
        sum(counts),
        pooled([each.value for each in results], counts),
        pooled([each.gradient for each in results], counts),
    )


def pooled(rows: Sequence[Stats], counts: Sequence[int]) -> Stats:
    measured = [(row, count) for row, count in zip(rows, counts, strict=True) if not math.isnan(row.nan)]
    if len(measured) < 2:
        return measured[0][0] if measured else UNMEASURED
    tallies = [sum(column) for column in zip(*(row[4:] for row, _ in measured), strict=True)]
    finite = [(row, count - row.nan - row.inf) for row, count in measured if not math.isnan(row.min)]
    if not finite:
        return Stats(*UNMEASURED[:4], *tallies)
    mean = sum(row.mean * count for row, count in finite) / max(1, sum(count for _, count in finite))
    lows, highs, _, norms = zip(*(row[:4] for row, _ in finite), strict=True)
    return Stats(min(lows), max(highs), mean, math.hypot(*norms), *tallies)


def bits_of_headroom(peak: float, dtype: str) -> float | None:
    """How often a value can double before it overflows."""
    return math.log2(LARGEST[dtype]) - math.log2(peak) if dtype in LARGEST and 0 < peak < math.inf else None


def sparkline(values: Sequence[float], most_bars: int | None = None) -> str:
    """A bar for each value, or for the mean of some. On a log scale if they span more than two powers of ten."""
    if most_bars and len(values) > most_bars:
        parts = (values[len(values) * n // most_bars : len(values) * (n + 1) // most_bars] for n in range(most_bars))
        values = [sum(value / len(part) for value in part) for part in parts]
    finite = [value for value in values if math.isfinite(value)]
    if finite and max(finite) > 100 * min(finite) > 0:
        return sparkline([math.log(value) if math.isfinite(value) else value for value in values if value])
    low = min(finite, default=0.0)
    width = max(finite, default=0.0) / 2 - low / 2
    levels = [(value / 2 - low / 2) / width if width else value - low for value in values]
    return "".join(_BARS[round(level * (len(_BARS) - 1))] if math.isfinite(level) else NOT_FINITE for level in levels)
