"""overflow-forecast and growing-logits: a peak whose trend runs into a limit."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from probe_lsp.analysis.phrases import number, percent, plural
from probe_lsp.analysis.reasons import LARGEST
from probe_lsp.analysis.silent.layout import Key
from probe_lsp.analysis.silent.look import Context, Look
from probe_lsp.analysis.silent.signs import Rule, Sign, sign_at

# How many of the latest points are fitted, the share of their variance that the fit must explain, and their least rise.
_WINDOWS = ((16, 0.7, 1.3), (10, 0.8, 1.3), (6, 0.9, 1.6), (4, 0.97, 4.0))
# A peak is judged once it is this near its limit.
_NEAR = 1 / 4
# One that has risen steeply, and will get there within a few steps, is judged from further off.
_STEEP_RISE, _FEW_STEPS, _NEAR_IF_FAST = 8.0, 12, 1 / 512
_LEAST_GROWTH_OF_LOGITS = 4
Point = tuple[int, float]


class Trend(NamedTuple):
    first: Point
    last: Point
    steps_left: float

    @property
    def rise(self) -> str:
        return f"the peak rose from {number(self.first[1])} in step {self.first[0]} to {number(self.last[1])}"


class Forecast(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._peaks: dict[Key, deque[Point]] = {}
        self._logits: dict[Key, deque[Point]] = {}
        self._first_logits: dict[Key, float] = {}

    def look(self, look: Look) -> Iterator[Sign]:
        layout, limit = look.layout, LARGEST["float16"]
        peaks = ((node, look.values[node].peak) for node in layout.halves)
        if trends := self._trends(look, self._peaks, peaks, limit):
            # What overflows is the first of the calls that get there at about the same time.
            highest = max(trend.last[1] for trend in trends.values())
            node, trend = next(each for each in trends.items() if each[1].last[1] >= 0.9 * highest)
            what = (
                f"the float16 output of {layout.ops[node]} is at {percent(trend.last[1] / limit)} of the maximum "
                f"and will overflow in about {plural(_roughly(trend.steps_left), 'step')}: {trend.rise}"
            )
            remedy = "normalise or scale down before this call, add weight decay, or use bfloat16 or float32 here"
            sign = sign_at("overflow-forecast", look, node, what, remedy)
            sign.key = None
            yield sign
        logits = list(_attention_logits(look))
        for node, size in logits:
            self._first_logits.setdefault(layout.key(node), size)
        limit = self.thresholds.largest_logit
        for node, trend in self._trends(look, self._logits, logits, limit).items():
            if trend.last[1] >= _LEAST_GROWTH_OF_LOGITS * self._first_logits[layout.key(node)]:
                fate = f"will pass {number(limit)} in about {plural(_roughly(trend.steps_left), 'step')}"
                what = f"the attention logits {fate if trend.last[1] < limit else 'keep growing'}: {trend.rise}"
                remedy = "normalise the queries and keys (QK-norm), cap the logits, or lower the learning rate"
                sign = sign_at("growing-logits", look, node, what, remedy)
                sign.key = None
                yield sign
                break

    def _trends(
        self, look: Look, history: dict[Key, deque[Point]], peaks: Iterable[tuple[int, float]], limit: float
    ) -> dict[int, Trend]:
        highest: dict[Key, tuple[int, float]] = {}
        for node, peak in peaks:
            if peak > highest.get(key := look.layout.key(node), (0, 0.0))[1]:
                highest[key] = (node, peak)
        trends = {}
        for key, (node, peak) in highest.items():
            points = history.setdefault(key, deque(maxlen=_WINDOWS[0][0]))
            if not points or look.step > points[-1][0]:
                points.append((look.step, peak))
            if peak >= limit * _NEAR_IF_FAST:
                horizon, is_near = self.thresholds.forecast_steps, peak >= limit * _NEAR
                trend = trend_towards(limit, list(points), 1.0 if is_near else _STEEP_RISE)
                if trend and trend.steps_left <= (horizon if is_near else min(horizon, _FEW_STEPS)):
                    trends[node] = trend
        return dict(sorted(trends.items()))


def trend_towards(limit: float, points: Sequence[Point], least_rise: float = 1.0) -> Trend | None:
    """By a straight or an exponential line, whichever fits better. None unless the rise is steady and goes on."""
    for count, least_fit, rise in _WINDOWS:
        steps, peaks = zip(*points[-count:], strict=True)
        if len(steps) < count or peaks[-1] < max(rise, least_rise) * peaks[0]:
            continue
        scales = ((peaks, limit), ([math.log(each) for each in peaks], math.log(limit)))
        fit, values, target = max((statistics.correlation(steps, values), list(values), end) for values, end in scales)
        slope = statistics.linear_regression(steps, values).slope
        lately = statistics.linear_regression(steps[-count // 2 :], values[-count // 2 :]).slope
        if fit > 0 and fit**2 >= least_fit and lately >= slope / 2:
            return Trend(points[-count], points[-1], max(0.0, target - values[-1]) / slope)
    return None


def _attention_logits(look: Look) -> Iterator[tuple[int, float]]:
    layout = look.layout
    for node in layout.with_op(("softmax", "attention")):
        inputs = layout.inputs[node]
        if layout.ops[node] == "softmax":
            if inputs and len(layout.nodes[node].shape) > 2 and layout.is_attention(node):
                yield node, look.values[inputs[0]].max
        # A fused call hides its logits. This is that of a typical query and key that point the same way.
        elif layout.nodes[node].op == "scaled_dot_product_attention" and len(inputs) > 1:
            yield node, look.rms(inputs[0]) * look.rms(inputs[1]) * math.sqrt(layout.nodes[inputs[0]].shape[-1])


def _roughly(steps: float) -> float:
    return max(1.0, float(f"{steps:.2g}"))
