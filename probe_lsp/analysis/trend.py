"""What the deep steps before a NaN show of its coming."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from probe_lsp.analysis import operators
from probe_lsp.analysis.phrases import number
from probe_lsp.trace.records import Deep, Finding, Graph, Site
from probe_lsp.trace.stats import Stats

DEEP_STEPS_KEPT = 16
# Noise runs one way for so many points now and then, but it does not get far.
LEAST_POINTS = 4
_SHARE_OF_THE_WAY_LEFT, _LEAST_RISE = 0.5, 1.5
_ORDINALS = ("first", "second")


class Trends:
    def __init__(self, sites: Mapping[int, Site]) -> None:
        self._sites = sites
        self._history: deque[tuple[Graph, Deep]] = deque(maxlen=DEEP_STEPS_KEPT)

    def add(self, graph: Graph, deep: Deep) -> None:
        self._history.append((graph, deep))

    def sentence_for(self, finding: Finding) -> str | None:
        places = (finding.location, finding.library)
        sites = {key for key, site in self._sites.items() if (site.user, site.library) == places}
        history = [(deep.step, self._inputs(graph, deep, sites, finding)) for graph, deep in self._history]
        divides_by_zero = finding.op == "div" and len(finding.inputs) == 2 and finding.inputs[1].stats.zero
        for position, operand in enumerate(finding.inputs[: len(_ORDINALS)]):
            # Then what is divided has no part in it.
            if divides_by_zero and not position:
                continue
            points = [(step, inputs[position]) for step, inputs in history if step < finding.step and inputs[position:]]
            subject = f"the {_ORDINALS[position]} input" if len(finding.inputs) > 1 else "the input"
            lows = [(step, -min(each.min for each in calls)) for step, calls in points]
            peaks = [(step, max(each.peak for each in calls)) for step, calls in points]
            # A minimum that was negative all along did no harm by falling, unless its size is the trouble.
            start, edge = _start_of_rise(lows, -operand.stats.min), float(finding.op == "log1p")
            if start and 0 < edge - lows[-1][1] <= _SHARE_OF_THE_WAY_LEFT * (edge - start[1]):
                return f"{subject}'s minimum has been falling since step {start[0]}, when it was {number(-start[1])}"
            if (start := _start_of_rise(peaks, operand.stats.peak)) and peaks[-1][1] >= _LEAST_RISE * start[1]:
                return f"{subject}'s peak has been rising since step {start[0]}, when it was {number(start[1])}"
        return None

    @staticmethod
    def _inputs(graph: Graph, deep: Deep, sites: set[int], finding: Finding) -> list[list[Stats]]:
        """For each tensor that the call takes, its statistics in each of the step's calls."""
        nodes = [node for node in graph.nodes if node.site in sites and (node.module or None) == finding.module]
        nodes = [node for node in nodes if operators.canonical(node.op) == finding.op]
        rows = deep.values.rows() if nodes else []
        calls = [[rows[each] for each in node.inputs if type(each) is int] for node in nodes]
        return [list(each) for each in zip(*calls, strict=False)]


def _start_of_rise(points: Sequence[tuple[int, float]], now: float) -> tuple[int, float] | None:
    """The first point of the unbroken rise that ends in `now`."""
    rise: list[tuple[int, float]] = []
    for point in reversed(points):
        if not -math.inf < point[1] < (rise[-1][1] if rise else now):
            break
        rise.append(point)
    return rise[-1] if len(rise) >= LEAST_POINTS else None
