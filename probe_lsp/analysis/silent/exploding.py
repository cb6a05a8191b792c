"""exploding-gradient: a gradient far above the run's usual one, or one that the layers blow up from the start."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from probe_lsp.analysis import operators
from probe_lsp.analysis.deep_flow import DATA
from probe_lsp.analysis.phrases import number
from probe_lsp.analysis.silent import gains
from probe_lsp.analysis.silent.layout import Key
from probe_lsp.analysis.silent.look import Context, Look
from probe_lsp.analysis.silent.signs import Rule, Sign, sign_at, spoken
from probe_lsp.trace.records import Step

FIRST_STEPS = 3
# So many steps out of the last so many tell it from a spike.
LEAST_STEPS, WINDOW = 3, 8
# The usual norm follows the run's no faster than this, so that it cannot keep up with an explosion.
_FASTEST_RISE, _FASTEST_FALL = 1.1, 0.999
# A gradient that only wakes up, as after a start near zero, stays below this many times the first loss, or 1.
_TIMES_THE_LOSS = 10
_NOTICEABLE = 3.0
_REMEDY = "normalise here or initialise with a smaller gain, and clip the gradient's norm"


@dataclass
class _Level:
    """One model's gradient norm."""

    usual: float = 0.0
    steps: int = 0
    # The first step and its norm, until a deep step has been there to explain it.
    start: tuple[int, float] | None = None
    high_steps: list[int] = field(default_factory=list)


class ExplodingGradient(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._levels: dict[int, _Level] = {}
        self._latest: Look | None = None
        self._calm: Look | None = None
        self._sign: Sign | None = None
        self._expiry = 0
        # What the first step showed stands for as many steps as a sign needs, whatever the optimizer then makes of it.
        self._stands_until = -1

    def look(self, look: Look) -> None:
        self._latest = look
        # A model that was built again has a history of its own.
        known = {each.weight.slot[0] for each in look.trained if each.weight.slot and not each.is_new}
        for key in {each.weight.slot[0] for each in look.trained if each.weight.slot} - known:
            if key in self._levels and self._levels[key].steps > FIRST_STEPS:
                del self._levels[key]
                self._calm = None

    def step(self, step: Step) -> list[Sign] | None:
        is_calm, has_news = True, False
        for key, packed in step.gradient_norms:
            norm = math.hypot(*packed.numbers()) / (step.loss_scale or 1.0)
            if not 0 < norm < math.inf:
                continue
            level = self._levels.get(key) or self._levels.setdefault(key, _Level())
            level.steps += 1
            if level.steps == 1:
                level.start = step.number, norm
            if level.start and self._latest and level.steps <= FIRST_STEPS:
                self._check_the_start(self._latest, *level.start, step.number)
                level.start = None
            if norm > self.thresholds.exploding_factor * level.usual > 0 and norm > self._floor():
                self._note_high(step, key, level, norm)
                has_news = True
            elif level.steps <= FIRST_STEPS:
                level.usual = max(level.usual, norm)
            elif norm > level.usual:
                level.usual = min(norm, level.usual * _FASTEST_RISE)
            else:
                level.usual *= _FASTEST_FALL
            is_calm = is_calm and norm <= level.usual
        if is_calm and self._latest and self._latest.step == step.number and not self._sign:
            self._calm = self._latest
        if self._sign and step.number > self._expiry:
            self._sign = None
            return []
        return [self._sign] if self._sign and (has_news or step.number <= self._stands_until) else None

    def _floor(self) -> float:
        return _TIMES_THE_LOSS * max(1.0, abs(self.context.first_loss))

    def _check_the_start(self, look: Look, since: int, norm: float, step: int) -> None:
        """With no history to go by, both the gradient and the layers' magnification must be far out of the ordinary."""
        factor = self.thresholds.exploding_factor
        if norm < factor**2:
            return
        layers = [node for node in look.layout.layers if 0 < look.gradients[node].norm < math.inf]
        if not layers:
            return
        inputs = [each for each in look.layout.inputs[layers[0]] if "float" in look.layout.nodes[each].dtype]
        start = next((size for each in (*inputs, layers[0]) if (size := look.rms(each)) > 0), math.inf)
        forward = max(map(look.rms, layers)) / max(start, 1.0)
        recurrent = [
            each for node in look.layout.with_op(operators.RECURRENT) for each in look.layout.layers.get(node, ())
        ]
        recurrent = [each for each in recurrent if 0 < look.gradient_norm(each) < math.inf]
        steepest = max([*layers, *recurrent], key=look.gradient_norm)
        backward = look.gradient_norm(steepest) / look.gradients[layers[-1]].norm
        if forward >= factor:
            culprit = gains.first_to_account_for(look, gains.forward_gains(look, max(layers, key=look.rms)))
            how = f"the activations grow {number(forward)} times through the layers"
        elif backward >= factor**2:
            culprit = gains.first_to_account_for(look, gains.backward_gains(look, layers[-1]))
            culprit = gains.sender_of_gradient(look, steepest) if steepest in recurrent else culprit
            how = f"it grows {number(backward)} times on its way back"
        else:
            return
        if culprit is not None:
            op = look.layout.ops[culprit]
            what = f"the gradient's norm is {number(norm)} from the start: {how}, beginning with {op}"
            sign = sign_at("exploding-gradient", look, culprit, what, _REMEDY)
            # Some pretrained models have huge activations, and a loss may have been scaled by hand.
            sign.severity = "info" if self.context.is_in_a_library(sign.site) else "warning"
            self._raise(sign, since, step)
            self._stands_until = step + LEAST_STEPS - 1

    def _note_high(self, step: Step, key: int, level: _Level, norm: float) -> None:
        level.high_steps = [*(each for each in level.high_steps if each > step.number - WINDOW), step.number]
        since = level.high_steps[0]
        what = f"the gradient's norm has grown from its usual {number(level.usual)} to {number(norm)}"
        look = self._latest
        # Only a look can tell it from a new model that has taken the old one's place.
        if look is None or look.step < since:
            return
        if self._sign and self._sign.severity != "info" and len(level.high_steps) > LEAST_STEPS:
            sign = self._sign
        elif self._calm and (found := _start_of_growth(self._calm, look, norm / level.usual)):
            sign = sign_at("exploding-gradient", look, found[0], f"{what}: {found[1]}", _REMEDY)
        else:
            sign = self._at_the_steepest_weight(step, key, what)
        if sign is not self._sign and self._calm and _follows_the_loss(self._calm, look, norm, step.loss):
            sign.severity, sign.remedy = "info", "if the targets or the loss were not meant to change, look at them"
        self._raise(sign, since, step.number)

    def _at_the_steepest_weight(self, step: Step, key: int, what: str) -> Sign:
        norms = dict(step.gradient_norms)[key].numbers()
        slot = (key, norms.index(max(norms)))
        known = self._latest.trained if self._latest else []
        weight = next((each.weight for each in known if each.weight.slot == slot), None)
        if weight is None:
            return Sign("exploding-gradient", None, what, _REMEDY)
        what += f", and largest for {spoken(weight.name)}"
        return Sign("exploding-gradient", weight.site, what, _REMEDY, module=weight.module or None)

    def _raise(self, sign: Sign, since: int, step: int) -> None:
        sign.phase, sign.key, sign.since, sign.looks = "backward", None, since, LEAST_STEPS
        self._sign, self._expiry = sign, step + WINDOW


def _follows_the_loss(calm: Look, look: Look, norm: float, loss: float | None) -> bool:
    """The layers give what they gave, and the gradient is in proportion to a loss that asks more of them."""
    growths = _growths(calm, look, _size_of_value)
    layers = [growths[node] for node in look.layout.layers if node in growths]
    return norm <= _TIMES_THE_LOSS * abs(loss or 0.0) and max(layers, default=math.inf) < _NOTICEABLE


def _start_of_growth(calm: Look, look: Look, growth: float) -> tuple[int, str] | None:
    """The first call in the forward pass that has grown; if none has by enough, the first in the backward pass."""
    layout = look.layout
    forward = _growths(calm, look, _size_of_value)
    if (top := max(forward.values(), default=0.0)) >= max(_NOTICEABLE, growth**0.25):
        node = next(node for node, ratio in forward.items() if ratio >= max(_NOTICEABLE, top**0.1))
        if layout.ops[layout.source(node)] == DATA:
            user = next(layout.consumers(node), node)
            return user, f"an input of {layout.ops[user]} is {number(forward[node])} times as large as before"
        return node, f"it starts with the output of {layout.ops[node]}, {number(forward[node])} times as large"
    backward = _growths(calm, look, lambda each, node: each.gradient_norm(node) / each.loss_scale)
    if (top := max(backward.values(), default=0.0)) >= max(_NOTICEABLE, growth**0.5):
        node = max(node for node, ratio in backward.items() if ratio >= max(_NOTICEABLE, top**0.3))
        suspects = [each for each in layout.users[node] if not operators.is_smooth(layout.ops[each])]
        sender = next(filter(look.has_gradient, suspects), gains.sender_of_gradient(look, node))
        if sender is not None:
            return sender, f"it starts with that of {layout.ops[sender]}, {number(backward[node])} times as large"
    return None


def _size_of_value(look: Look, node: int) -> float:
    layout = look.layout
    matters = look.has_gradient(node) or any(map(look.has_gradient, layout.users[node]))
    is_number = "float" in layout.nodes[node].dtype and layout.ops[node] not in gains.MASKING
    return look.rms(node) if matters and is_number else math.nan


def _growths(calm: Look, look: Look, size: Callable[[Look, int], float]) -> dict[int, float]:
    """For each node in order, its size over the largest that its like had in the calm step."""
    before: dict[Key, float] = {}
    for node in range(len(calm.layout.nodes)):
        if (value := size(calm, node)) > before.get(calm.layout.key(node), 0.0):
            before[calm.layout.key(node)] = value
    ratios = (size(look, node) / before.get(look.layout.key(node), math.nan) for node in range(len(look.values)))
    return {node: ratio for node, ratio in enumerate(ratios) if 0 < ratio < math.inf}
