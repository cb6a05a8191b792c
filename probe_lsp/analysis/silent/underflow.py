"""underflow: a tensor or its gradient, so small for its dtype that most of it is flushed to zero."""

import math

from probe_lsp.analysis import operators
from probe_lsp.analysis.phrases import number, percent
from probe_lsp.analysis.reasons import ROUNDS_TO_ZERO_BELOW
from probe_lsp.analysis.silent.look import Look
from probe_lsp.analysis.silent.signs import Rule, Sign, sign_at

LOOKS = 6
_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126, "float32": 2.0**-126}
# These give no zero for inputs that hold none, unless it is by underflow.
_KEEP_NONZERO = operators.family("to type mul div pow square exp prod cumprod matmul linear")
# Nor do their derivatives.
_DENSE_DERIVATIVES = operators.family(
    "to type float mul div mean linear matmul conv1d conv2d conv3d mse_loss cross_entropy log_softmax layer_norm"
)


class Underflow(Rule):
    def look(self, look: Look) -> list[Sign]:
        layout = look.layout
        for node in layout.with_op(_KEEP_NONZERO):
            if look.values[node].zero >= 1 and (share := self._flushed_values(look, node)):
                dtype = layout.nodes[node].dtype
                subject = f"the cast to {dtype}" if layout.ops[node] in ("to", "type") else layout.ops[node]
                remedy = "work with logarithms, rescale the inputs first, or compute this in a wider dtype"
                return [_sign(look, node, f"{subject} flushes {percent(share)} of its result to 0", dtype, remedy)]
        for node in reversed(layout.halves):
            if look.gradients[node].zero >= 1 and (found := self._flushed_gradient(look, node)):
                user, share = found
                what = f"{percent(share)} of the gradient that {layout.ops[user]} passes back is flushed to 0"
                sign = _sign(look, user, what, "float16", "scale the loss with torch.amp.GradScaler, or use bfloat16")
                sign.phase = "backward"
                return [sign]
        return []

    def _flushed_values(self, look: Look, node: int) -> float:
        layout = look.layout
        smallest = _SMALLEST_NORMAL.get(layout.nodes[node].dtype, 0.0)
        # Tails that vanish beside values of ordinary size, as in a softmax, do no harm.
        if not look.values[node].peak < math.sqrt(smallest) or 0.0 in layout.numbers(node):
            return 0.0
        # An input that was not measured, such as a weight, may be all zeros: the share is then NaN.
        share = look.zero_share(node) - sum(_zeros_given(look, each) for each in layout.inputs[node])
        matters = look.has_gradient(node) or any(map(look.has_gradient, layout.consumers(node)))
        return share if share >= self.thresholds.underflow_share and matters and layout.inputs[node] else 0.0

    def _flushed_gradient(self, look: Look, node: int) -> tuple[int, float] | None:
        layout = look.layout
        users = [each for each in layout.users[node] if look.has_gradient(each)]
        if len(users) != 1 or not look.gradients[node].peak < _SMALLEST_NORMAL["float16"]:
            return None
        [user] = users
        if layout.ops[user] not in _DENSE_DERIVATIVES or 0.0 in layout.numbers(user):
            return None
        others = [each for each in layout.inputs[user] if each != node and "float" in layout.nodes[each].dtype]
        masked = sum(_zeros_given(look, each) for each in others) if "loss" not in layout.ops[user] else 0.0
        share = look.zero_share(node, True) - look.zero_share(user, True) - masked
        # A loss that has been learnt to the last bit has no gradient left to lose.
        return (user, share) if share >= self.thresholds.underflow_share and not self.context.has_learnt() else None


def _zeros_given(look: Look, node: int) -> float:
    """The share of an input that gives zeros by right."""
    if node in look.weight_at:
        return float(not look.weight_at[node].stats.weight)
    return look.zero_share(node) + look.values[node].inf / (look.layout.size(node) or 1)


def _sign(look: Look, node: int, what: str, dtype: str, remedy: str) -> Sign:
    what += f": {dtype} holds nothing below {number(2 * ROUNDS_TO_ZERO_BELOW[dtype])}"
    sign = sign_at("underflow", look, node, what, remedy, LOOKS)
    sign.key = None
    return sign
