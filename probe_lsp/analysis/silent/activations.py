"""dead-layer and saturated-layer: an activation that no longer responds to its input."""

import math
from collections.abc import Callable, Hashable, Iterator

from probe_lsp.analysis import operators
from probe_lsp.analysis.phrases import number, percent, plural
from probe_lsp.analysis.silent.layout import Key
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.analysis.silent.signs import Rule, Sign, sign_at, spoken

LOOKS = 8
_RECTIFIERS = operators.family("relu relu6 threshold clamp_min rnn_relu rnn_relu_cell")
_SMOOTH_RECTIFIERS = operators.family("gelu silu mish softplus elu celu selu hardswish")
_SQUASHES = operators.family("tanh sigmoid softmax rnn_tanh rnn_tanh_cell")
_CLAMPS = operators.family("hardtanh hardsigmoid relu6 clamp clip")
_ACTIVATIONS = _RECTIFIERS | _SMOOTH_RECTIFIERS | _SQUASHES | _CLAMPS
# Below this, a smooth rectifier's slope is under 2%.
_FLAT_BELOW = -4.0
# A trained model's confident logits stay below this size.
_ABSURD_LOGIT = 20.0
# Near ties keep a softmax's mean slope up, however large its logits.
_LEEWAY_OF_SOFTMAX = 2.5
# A slope of so many times the threshold is well clear of it.
_CLEAR = 4.0
_LEAST_ELEMENTS = 8
# With fewer samples, a sparse layer's units may all be silent by chance.
_LEAST_SAMPLES = 16
_REVIVE = "lower the learning rate, centre the layer's inputs and its bias, or use a leaky activation"
_RESCALE = "normalise or scale down what goes in, or initialise the layer before it with smaller weights"


class Activations(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_responded: set[Hashable] = set()
        self._first_step: int | None = None
        self._first_steps: dict[Hashable, int] = {}
        # The last step in which each squashing activation was well clear of saturation.
        self._last_clear: dict[Hashable, int] = {}

    def look(self, look: Look) -> list[Sign]:
        if self._first_step is None:
            self._first_step = look.step
        calls: dict[Key, list[int]] = {}
        for node in look.layout.with_op(_ACTIVATIONS):
            if look.has_gradient(node) and look.layout.inputs[node] and look.values[node].peak >= 0:
                calls.setdefault(look.layout.key(node), []).append(node)
        signs = [sign for key, nodes in calls.items() for sign in self._signs(look, key, nodes)]
        # The first starves those after it of input, and those before it of gradient.
        signs.sort(key=lambda sign: sign.severity == "info")
        for sign in signs[:1]:
            sign.key = sign.severity
            if len(signs) > 1:
                sign.notes.append(f"{plural(len(signs) - 1, 'later activation')} fared the same")
        return signs[:1]

    def _signs(self, look: Look, key: Key, nodes: list[int]) -> Iterator[Sign]:
        layout, op = look.layout, key[2]
        is_late = self._first_steps.setdefault(key, look.step) > LOOKS
        if sum(map(layout.size, nodes)) < _LEAST_ELEMENTS:
            return
        stuck = _same_layers(look, nodes, self._is_dead if op not in _SQUASHES else self._is_flat)
        if not stuck:
            self._has_responded.add(key)
            if op in _SQUASHES and all(_slope(look, each) > _CLEAR * self.thresholds.saturated_slope for each in nodes):
                self._last_clear[key] = look.step
            return
        # Learning does not saturate a layer in one step, so that is as bad as being born so.
        if self._last_clear.get(key) == look.step - 1:
            self._has_responded.discard(key)
        node = stuck[0]
        layer = _layer_of(look, node)
        is_hidden = layout.feeds_a_layer(node)
        before = look.values[layout.inputs[node][0]]
        inputs = f"its input lies between {number(before.min)} and {number(before.max)}"
        if op in _SQUASHES:
            if not self._is_a_fault(look, key, node, layer is not None, is_hidden):
                return
            what = f"{op} is saturated, with {percent(_slope(look, node))} of its greatest slope on average"
            if op != "softmax":
                what += f": {inputs}"
            sign = sign_at("saturated-layer", look, node, what, _RESCALE, LOOKS)
        # Outside a model, or after other arithmetic, it is a hinge or a penalty, which is meant to reach 0.
        elif layer is None or not (is_hidden or key[1]):
            return
        elif op in _CLAMPS and look.values[node].peak:
            if key in self._has_responded and self.context.has_learnt():
                return
            what = f"{op} cuts off nearly all of its input, and passes no gradient there: {inputs}"
            sign = sign_at("saturated-layer", look, node, what, _RESCALE, LOOKS)
        elif op in _SMOOTH_RECTIFIERS or not look.values[node].peak:
            what = f"{op} is off for every unit and sample, so nothing before it learns: {inputs}"
            sign = sign_at("dead-layer", look, node, what, _REVIVE, LOOKS)
        else:
            what = f"{percent(_idle_share(look, node))} of the units of {op} have been off for every recent sample"
            sign = sign_at("dead-layer", look, node, what, _REVIVE, LOOKS)
        # Pretrained models hold such layers, and work. So may a run that was resumed or joined,
        # and a later model that has had time to learn before its first look.
        is_trained = self.context.is_in_a_library(sign.site) or (self._first_step or 0) > LOOKS
        is_trained = is_trained or (is_late and self.context.has_learnt())
        if is_trained and look.values[node].peak and key not in self._has_responded:
            sign.severity = "info"
        for each in _weights_before(look, node)[:1]:
            name = spoken(each.weight.name)
            sign.related = self.context.related(each.weight.site, f"{name}, which feeds it, is made here")
        yield sign

    def _is_dead(self, look: Look, node: int) -> bool:
        op, source = look.layout.ops[node], look.layout.inputs[node][0]
        if op in _SMOOTH_RECTIFIERS:
            return look.values[source].max < _FLAT_BELOW
        if look.values[node].peak == 0:
            return True
        share = self.thresholds.dead_share
        if op in _CLAMPS and look.zero_share(source, True) >= (1 + share) / 2 and look.zero_share(node, True) < 0.5:
            return look.zero_share(node) < share or op != "relu6"
        shape = look.layout.nodes[node].shape
        has_samples = len(shape) > 1 and math.prod(shape[:-1]) >= _LEAST_SAMPLES
        # Units whose input is exactly 0 were pruned.
        is_silent = look.zero_share(node) >= share and look.zero_share(source) < share / 2
        return is_silent and has_samples and _idle_share(look, node) >= share

    def _is_flat(self, look: Look, node: int) -> bool:
        leeway = _LEEWAY_OF_SOFTMAX if look.layout.ops[node] == "softmax" else 1.0
        return _slope(look, node) < leeway * self.thresholds.saturated_slope

    def _is_a_fault(self, look: Look, key: Key, node: int, follows_a_layer: bool, is_hidden: bool) -> bool:
        """Outputs, gates and attention grow sharp as a model learns, and a steep sigmoid is a way to binarise."""
        layout = look.layout
        was_born_so = key not in self._has_responded
        has_failed = was_born_so or not self.context.has_learnt()
        if key[2] == "softmax" and layout.is_attention(node):
            return was_born_so and 0 < look.values[node].mean <= 1 / 4
        if is_hidden and key[2] != "softmax":
            return was_born_so or (follows_a_layer and has_failed)
        is_gate = any(layout.ops[each] == "mul" and layout.feeds_a_layer(each) for each in layout.consumers(node))
        is_stuck_gate = is_gate and was_born_so and _slope(look, node) < self.thresholds.saturated_slope**3
        is_absurd = has_failed and look.rms(layout.inputs[node][0]) > _ABSURD_LOGIT
        return follows_a_layer and (is_stuck_gate or is_absurd)


def _layer_of(look: Look, node: int) -> int | None:
    """A recurrent call is a layer and its activation in one."""
    layout = look.layout
    return (
        node
        if layout.ops[node].startswith("rnn") and node in layout.layers
        else layout.layer_before(layout.inputs[node][0])
    )


def _same_layers(look: Look, nodes: list[int], is_stuck: Callable[[Look, int], bool]) -> list[int]:
    """An expression may follow several layers, or one many times. Give its calls after the first that is stuck."""
    after: dict[Hashable, list[int]] = {}
    for node in nodes:
        layer = _layer_of(look, node)
        after.setdefault(None if layer is None else tuple(look.layout.layers[layer]), []).append(node)
    return next((calls for calls in after.values() if all(is_stuck(look, node) for node in calls)), [])


def _slope(look: Look, node: int) -> float:
    """The mean slope over the greatest, which follows from the output's first two moments. NaN without them."""
    # A product overflows to Inf, where a power would raise.
    mean, square = look.values[node].mean, look.rms(node) * look.rms(node)
    op = look.layout.ops[node]
    if op == "softmax":
        return abs(1 - square / mean) if 0 < mean < 1 else math.nan
    return abs(4 * (mean - square) if op == "sigmoid" else 1 - square)


def _weights_before(look: Look, node: int) -> list[Trained]:
    layer = _layer_of(look, node)
    parameters = [] if layer is None else look.layout.layers[layer]
    return [look.weight_at[each] for each in parameters if each in look.weight_at]


def _idle_share(look: Look, node: int) -> float:
    """A unit that never fires leaves its weights in the layer before without a gradient."""
    return min((each.stats.idle for each in _weights_before(look, node) if each.stats.gradient > 0), default=0.0)
