"""loss-spike: a loss far above the recent ones, with the samples and layers that account for it."""

import math

from probe_lsp.analysis.phrases import number, percent, plural
from probe_lsp.analysis.silent.look import Context, Look
from probe_lsp.analysis.silent.signs import Rule, Sign, spoken
from probe_lsp.thresholds import Thresholds
from probe_lsp.trace.records import LayerAtSpike, Spike, Step

# Long enough for what it may be the start of, such as an explosion, to show.
STEPS_TO_WAIT = 2
MOST_LAYERS_NAMED = 3
_NOTICEABLE = 3.0


def is_severe(loss: float, recent_high: float, highest: float, thresholds: Thresholds) -> bool:
    """A loss that only goes back to where it once was is a hard batch or a new task."""
    return loss >= thresholds.spike_factor * recent_high and loss >= 2 * highest


def _has_learnt_targets(look: Look) -> bool:
    """Whether a model makes what the loss aims at, as in Q-learning, where a rare reward is a jump and no fault."""
    layout = look.layout
    learning = set(filter(look.has_gradient, layout.layers))
    targets = layout.downstream(layout.layers.keys() - layout.upstream(learning))
    return any(map(look.has_gradient, targets))


class LossSpike(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._spike: Spike | None = None
        self._sign: Sign | None = None
        self._last_step: Step | None = None
        self._calm: Look | None = None
        self._is_a_shift = False

    def note(self, spike: Spike) -> None:
        if self._spike is None or (self._spike.step == spike.step and spike.loss > self._spike.loss):
            self._spike = spike

    def look(self, look: Look) -> None:
        if self._spike is None:
            self._calm = look

    def step(self, step: Step) -> list[Sign] | None:
        spike, before, self._last_step = self._spike, self._last_step, step
        if spike is None:
            return None
        if not 0 <= step.number - spike.step <= STEPS_TO_WAIT:
            self._spike = self._sign = None
            return []
        if self._sign is None:
            self._sign = self._describe(spike, before, step)
            self._is_a_shift = not (spike.rows or self._first_large_layer(spike))
        elif self._is_a_shift:
            # With the layers as usual, a loss that stays at its new level has a new term or a new task.
            self._is_a_shift = 2 * spike.recent_high < (step.loss or 0.0) < 2 * spike.loss
            if self._is_a_shift and step.number == spike.step + STEPS_TO_WAIT:
                self._sign.severity = "info"
        return [self._sign]

    def _describe(self, spike: Spike, before: Step | None, step: Step) -> Sign:
        what = f"the loss jumped to {number(spike.loss)} from at most {number(spike.recent_high)} lately"
        remedy = "lower the learning rate or Adam's beta2, clip the gradient, and check what changed in the data"
        if spike.rows:
            what += f": {plural(len(spike.rows), 'sample')} of {spike.batch_size:,} made {percent(spike.share)} of it"
            remedy = "look at these samples and their labels; clean or drop them, or use a loss that outliers sway less"
        elif spike.batch_size > 1:
            what += ", across the whole batch"
        sign = Sign("loss-spike", spike.site, what, remedy, rows=spike.rows, since=spike.step, key=spike.step)
        sign.looks, sign.is_momentary = STEPS_TO_WAIT + 1, True
        if not is_severe(spike.loss, spike.recent_high, spike.highest, self.thresholds):
            sign.severity = "info"
        if found := self._first_large_layer(spike):
            layer, ratio = found
            than = "for the other samples" if spike.rows else f"in step {self._calm.step if self._calm else 0}"
            where = f"the output of {spoken(layer.module)}" if layer.module else "the input"
            sign.notes.append(f"it starts with {where}, which is {number(ratio)} times as large as {than}")
            sign.module, sign.related = layer.module or None, self.context.related(layer.site, "the spike starts here")
        elif spike.layers:
            sign.notes.append("every layer's output is of its usual size, so look at the targets")
        if not found and self._calm and _has_learnt_targets(self._calm):
            sign.severity = "info"
        sign.notes += filter(None, [self._steepest_modules(before or step, step), spike.obstacle])
        return sign

    def _first_large_layer(self, spike: Spike) -> tuple[LayerAtSpike, float] | None:
        usual: dict[str, float] = {}
        if not spike.rows and (calm := self._calm):
            nodes = calm.layout.nodes
            usual = {node.module: calm.rms(index) for index, node in enumerate(nodes) if node.module}
            if layers := list(filter(calm.has_gradient, calm.layout.layers)):
                usual[""] = calm.rms(next(iter(calm.layout.inputs[min(layers)]), min(layers)))
        for layer in spike.layers:
            reference = layer.others if spike.rows else usual.get(layer.module, math.nan)
            if layer.blamed >= _NOTICEABLE * reference > 0:
                return layer, layer.blamed / reference
        return None

    def _steepest_modules(self, before: Step, step: Step) -> str | None:
        earlier = dict(before.gradient_norms)
        rises: dict[str, float] = {}
        for key, packed in step.gradient_norms:
            names = self.context.parameter_names.get(key, [])
            for name, now, then in zip(names, packed.numbers(), earlier.get(key, packed).numbers(), strict=False):
                now, then = now / (step.loss_scale or 1.0), then / (before.loss_scale or 1.0)
                module = name.rpartition(".")[0] or name
                rises[module] = rises.get(module, 0.0) + max(0.0, now * now - then * then)
        total = sum(rises.values())
        if not 0 < total < math.inf:
            return None
        steepest = sorted(rises, key=lambda module: -rises[module])[:MOST_LAYERS_NAMED]
        shares = [f"{spoken(each)} ({percent(rises[each] / total)})" for each in steepest if rises[each] > total / 100]
        return f"the gradient rose most in {', '.join(shares)}" if shares else None
