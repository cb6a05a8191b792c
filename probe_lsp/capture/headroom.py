"""When to look again at float16 values that are growing, so that their overflow can be forecast in time."""

from __future__ import annotations

import math

from probe_lsp.analysis.reasons import LARGEST
from probe_lsp.capture.deep import Node
from probe_lsp.trace.stats import Stats

# A peak is looked at this many times in the steps that it would take to overflow.
LOOKS_BEFORE_AN_OVERFLOW = 8
# Noisy peaks near the limit would otherwise make every step deep.
FREE_LOOKS, STEPS_THAT_EARN_A_LOOK = 64, 256
_LEAST_PEAK = 4.0


class Headroom:
    def __init__(self) -> None:
        self._last: tuple[int, dict[tuple[str, int, str], float]] = (0, {})
        # Those taken for its sake alone.
        self.looks = 0

    def next_look(self, step: int, nodes: list[Node], values: list[Stats]) -> float:
        peaks: dict[tuple[str, int, str], float] = {}
        for node, stats in zip(nodes, values, strict=True):
            if node[4] == "float16" and stats.peak > peaks.get(node[:3], _LEAST_PEAK):
                peaks[node[:3]] = stats.peak
        (last_step, last_peaks), self._last = self._last, (step, peaks)
        # In intervals like the last, at the rate of the last.
        intervals = [
            math.log(LARGEST["float16"] / peak) / math.log(peak / last_peaks.get(key, _LEAST_PEAK))
            for key, peak in peaks.items()
            if peak > last_peaks.get(key, _LEAST_PEAK)
        ]
        if not intervals or self.looks > FREE_LOOKS + step / STEPS_THAT_EARN_A_LOOK:
            return math.inf
        return step + max(1, int(min(intervals) * (step - last_step) / LOOKS_BEFORE_AN_OVERFLOW))
