"""The likely reason why an optimizer step made non-finite weights or state."""

import math

from probe_lsp.analysis.evidence import Update
from probe_lsp.analysis.phrases import number
from probe_lsp.analysis.reasons import LARGEST, ROUNDS_TO_ZERO_BELOW, Reason


def reason_for_update(update: Update, dtype: str) -> Reason:
    for name, value in update.settings.items():
        if math.isnan(value) or (name == "lr" and math.isinf(value)):
            return Reason(f"its {name} is {value}", f"check what sets {name}, such as a schedule that divides by 0")
    gradient = update.gradient.stats if update.gradient else None
    if gradient and gradient.nonfinite:
        return Reason(
            "the gradient went bad between the backward pass and this step",
            "check what changes the gradients there, such as a normalisation that divides by 0",
        )
    keep_in_float32 = "keep the weights in float32 and use autocast"
    if gradient and update.state and gradient.peak * gradient.peak > LARGEST.get(dtype, math.inf):
        return Reason(
            f"a gradient of {number(gradient.peak)} has a square beyond {dtype}'s range",
            "clip the gradients"
            + (f", or {keep_in_float32}" if dtype == "float16" else ", and find what makes them grow"),
        )
    eps = update.settings.get("eps")
    if eps == 0:
        return Reason("its eps is 0, so a gradient of 0 gives 0/0", "use an eps above 0")
    if eps is not None and eps <= ROUNDS_TO_ZERO_BELOW.get(dtype, 0.0):
        return Reason(
            f"its eps of {eps:g} rounds to 0 in {dtype}, so small gradients are divided by 0",
            f"{keep_in_float32}, or raise eps to 1e-4 or more",
        )
    if gradient and gradient.peak == 0:
        return Reason("the gradient is 0 throughout, which it may divide by", "add an eps to what it divides by")
    step = f", with a learning rate of {update.settings['lr']:g}" if "lr" in update.settings else ""
    if gradient:
        step += f" and gradients up to {number(gradient.peak)}"
    return Reason(f"the update is not finite in {dtype}{step}", "lower the learning rate, or clip the gradients")
