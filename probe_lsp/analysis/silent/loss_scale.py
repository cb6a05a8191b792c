"""loss-scale-collapse: a gradient scaler that keeps halving, and skips a step each time."""

from probe_lsp.analysis import operators
from probe_lsp.analysis.deep_flow import DeepFlow
from probe_lsp.analysis.phrases import number, plural
from probe_lsp.analysis.silent.look import Context, Look
from probe_lsp.analysis.silent.signs import Rule, Sign
from probe_lsp.trace.records import Step

# A scale is proven once it has served this many steps in a row.
STEPS_THAT_PROVE_A_SCALE = 8
# A scale that has grown without need may fall a long way unharmed, but not this far and to this little.
_FALL, _TIMES_THE_LEAST = 1024, 64


class LossScaleCollapse(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._proven = 0.0
        self._sound_steps = self._skipped_steps = 0
        # The step and scale at which the present fall began.
        self._fall: tuple[int, float] | None = None
        self._latest: Look | None = None
        self._overflowed: Look | None = None

    def look(self, look: Look) -> None:
        self._latest = look
        if any(row.nonfinite for row in look.gradients):
            self._overflowed = look

    def step(self, step: Step) -> list[Sign] | None:
        scale = step.loss_scale
        if scale is None:
            return None
        if not step.skipped:
            self._sound_steps += 1
            if self._sound_steps != STEPS_THAT_PROVE_A_SCALE:
                return None
            self._proven, self._fall, self._overflowed, self._skipped_steps = scale, None, None, 0
            return []
        self._sound_steps, self._skipped_steps = 0, self._skipped_steps + 1
        since, start = self._fall = self._fall or (step.number, scale)
        least = self.thresholds.least_loss_scale
        if scale >= start or not (scale < least or scale <= min(self._proven / _FALL, least * _TIMES_THE_LEAST)):
            return None
        what = (
            f"the loss scale has fallen from {number(start)} to {number(scale)}, "
            f"and the scaler has skipped {self._skipped_steps:,} of the last {plural(step.number - since + 1, 'step')}"
        )
        remedy = "compute that part in float32, use bfloat16, or scale the loss down (a mean in place of a sum)"
        sign = Sign("loss-scale-collapse", None, what, remedy, "backward", since=since)
        self._locate(sign)
        return [sign]

    def _locate(self, sign: Sign) -> None:
        updaters = self._latest.updaters if self._latest else []
        sign.site = next((each.stepped for each in updaters if each.stepped is not None), None)
        if look := self._overflowed:
            flow = DeepFlow(look.layout.nodes, look.values, look.gradients, self.context.sites)
            if (origin := flow.add_gradient_origin()) is not None and (event := flow.events[origin]).site:
                sign.related = self.context.related(sign.site, "the skipped step")
                sign.site, sign.module, sign.op = event.site.id, event.module, operators.canonical(event.op)
                sign.what += f": the gradient of {sign.op} overflows"
