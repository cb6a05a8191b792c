"""When an optimizer step needs checking, and what to say about one that went wrong."""

import math
from numbers import Real

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from probe_lsp.analysis.evidence import Update
from probe_lsp.capture.checks import operand_of

# Its square, and a run's worth of steps of this size, are far inside float32's range.
LARGEST_SAFE_GRADIENT = 1e15
_WIDE_DTYPES = (torch.float32, torch.bfloat16, torch.float64)


def has_narrow_weights(optimizer: Optimizer) -> bool:
    return any(each.dtype not in _WIDE_DTYPES for group in optimizer.param_groups for each in group["params"])


def keeps_weights_finite(optimizer: Optimizer) -> bool:
    """Whether a step with safe gradients on wide weights is sure to, which spares reading them all again."""
    if type(optimizer) not in (SGD, Adam, AdamW):
        return False
    for group in optimizer.param_groups:
        rate, decay = group["lr"], group["weight_decay"]
        if isinstance(rate, Tensor) or not (0 <= rate < 1e3 and 0 <= rate * decay < 1):
            return False
        if (
            not all(0 <= each < 1 for each in group.get("betas") or (group["momentum"],))
            or not group.get("eps", 1) > 1e-20
        ):
            return False
    return True


def has_nonfinite_rate(optimizer: Optimizer) -> bool:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return any(isinstance(rate, float) and not math.isfinite(rate) for rate in rates)


def rounds_each_step(optimizer: Optimizer) -> bool:
    """torch's own add each step straight to the weight. Another's may keep what that rounds away."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def state_of(optimizer: Optimizer) -> list[tuple[Tensor, str, Tensor]]:
    """Each parameter with the name and value of its floating-point state."""
    return [
        (parameter, name, value)
        for parameter, state in optimizer.state.items()
        if isinstance(state, dict)
        for name, value in state.items()
        if isinstance(value, Tensor) and value.is_floating_point() and name != "step"
    ]


def describe_update(optimizer: Optimizer, parameter: Tensor, has_its_gradient: bool) -> Update:
    groups = (group for group in optimizer.param_groups if any(each is parameter for each in group["params"]))
    settings = {
        name: float(value)
        for name, value in next(groups, {}).items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }
    gradient = operand_of(parameter.grad) if has_its_gradient and parameter.grad is not None else None
    state = {name: operand_of(value) for owner, name, value in state_of(optimizer) if owner is parameter}
    return Update(type(optimizer).__name__, settings, gradient, state)
