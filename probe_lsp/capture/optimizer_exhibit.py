"""The exhibit for a step of one of torch's own optimizers, which is never replayed."""

import inspect

import torch
from torch import Tensor
from torch.optim import Optimizer

from probe_lsp.capture.optimizers import state_of
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.exhibits import Describer, Exhibit, Indescribable
from probe_lsp.trace.calls import Recipe
from probe_lsp.trace.pure_functions import OPTIMIZERS

# These need a certain device, or are of no use to a single step.
_LEFT_OUT = ("params", "capturable", "differentiable")
# Every other optimizer treats each element by itself, so a part of a large weight will do.
_NEED_THE_WHOLE = ("Adafactor", "Muon")
MOST_ELEMENTS = 1 << 16


def exhibit_of_step(optimizer: Optimizer, bad: Tensor) -> Exhibit | None:
    """`bad` is a weight or its state. Their earlier values are gone, so the nearest finite ones stand in."""
    name = type(optimizer).__name__
    weight = next((owner for owner, _, value in state_of(optimizer) if value is bad), bad)
    group = next((each for each in optimizer.param_groups if any(weight is one for one in each["params"])), None)
    if name not in OPTIMIZERS or type(optimizer) is not getattr(torch.optim, name) or not group or weight.grad is None:
        return None
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {
        key: value.item() if isinstance(value, Tensor) else value
        for key, value in group.items()
        if key in accepted and key not in _LEFT_OUT and value is not None
    }
    state = {key: value for key, value in optimizer.state.get(weight, {}).items() if isinstance(value, Tensor)}
    tensors = [weight, weight.grad, *state.values()]
    if not all(internals.is_ordinary(each) and not internals.is_wrapper_subclass(each) for each in tensors):
        return None
    # After a first step, the state is known to have been fresh.
    if "step" in state and state["step"] == 1:
        state = {}
    with internals.unobserved():
        start = int(bad.isfinite().view(torch.uint8).argmin())
        is_cut = name not in _NEED_THE_WHOLE and weight.numel() > MOST_ELEMENTS

        def part(tensor: Tensor) -> Tensor:
            return tensor.reshape(-1)[start : start + MOST_ELEMENTS] if is_cut and tensor.dim() else tensor

        describer = Describer()
        try:
            before = part(weight).nan_to_num()
            describer.add_named(f"torch.optim.{name}", (before, part(weight.grad)), settings)
            named = tuple((key, describer.given(part(value).nan_to_num())) for key, value in state.items())
            return describer.exhibit(Recipe("nonfinite", (), (), describer.tensor(before), optimizer_state=named))
        except Indescribable:
            return None
