"""When to look again at float16 values, so that their overflow can be forecast in time."""

import math
from collections import deque

from probe_lsp.analysis.reasons import LARGEST
from probe_lsp.capture.deep import Node
from probe_lsp.trace.stats import Stats

# A peak is looked at this many times in the steps that it would take to overflow.
LOOKS_BEFORE_AN_OVERFLOW = 10
# Noisy peaks near the limit would otherwise make every step deep.
FREE_LOOKS, STEPS_THAT_EARN_A_LOOK = 96, 256
# A drift may begin at any time. From step 1,024 on, the usual deep steps come sooner than this.
SHARE_OF_STEPS_BETWEEN_LOOKS = 1 / 4
_LOOKS_COMPARED = 4
_LEAST_PEAK = 4.0
_Peaks = dict[tuple[str, int, str], float]


class Headroom:
    def __init__(self) -> None:
        self._earlier: deque[tuple[int, _Peaks]] = deque(maxlen=_LOOKS_COMPARED)
        # Those taken for its sake alone.
        self.looks = 0

    def next_look(self, step: int, nodes: list[Node], values: list[Stats]) -> float:
        halves = [(node[:3], stats.peak) for node, stats in zip(nodes, values, strict=True) if node[4] == "float16"]
        if not halves:
            return math.inf
        peaks = dict(sorted((each for each in halves if each[1] > _LEAST_PEAK), key=lambda each: each[1]))
        # At the fastest rate that any peak has shown lately.
        steps_left = [
            (step - then) * math.log(LARGEST["float16"] / peak) / math.log(peak / earlier.get(key, _LEAST_PEAK))
            for then, earlier in self._earlier
            for key, peak in peaks.items()
            if peak > earlier.get(key, _LEAST_PEAK)
        ]
        self._earlier.append((step, peaks))
        wait = step * SHARE_OF_STEPS_BETWEEN_LOOKS
        if steps_left and self.looks < FREE_LOOKS + step / STEPS_THAT_EARN_A_LOOK:
            wait = min(wait, min(steps_left) / LOOKS_BEFORE_AN_OVERFLOW)
        return step + max(1, int(wait))
