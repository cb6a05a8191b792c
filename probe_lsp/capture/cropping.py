"""Cutting a large operator call down to a slice around its first non-finite element."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from probe_lsp.capture.nests import tensors_in, with_tensors
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.exhibits import MadeCall
from probe_lsp.numerics.statistics import measure

SMALL_ENOUGH_BYTES = 4 << 20


def cropped(call: MadeCall, bad: Tensor, gradient: Tensor | None = None) -> tuple[MadeCall, Tensor | None]:
    """`bad` is the call's result or, with the `gradient` that flowed into that, a tensor of its backward pass."""
    op: Any = call.function
    tensors = tensors_in([call.args, call.kwargs])
    if not all(map(internals.is_ordinary, [bad, *tensors])) or _nbytes(call) <= SMALL_ENOUGH_BYTES:
        return call, gradient
    is_pointwise = torch.Tag.pointwise in op.tags
    # Other operators are tried on each slice. That must not draw random numbers, or index out of range on a GPU.
    may_be_tried = (
        torch.Tag.nondeterministic_seeded not in op.tags
        and not internals.written_arguments(op, tuple(call.args), dict(call.kwargs))
        and all(each.is_floating_point() or each.dtype is torch.bool for each in tensors)
    )
    if not (is_pointwise or (may_be_tried and gradient is None)) or bad.dtype.itemsize == 1:
        return call, gradient
    if gradient is not None and gradient.shape != bad.shape:
        return call, gradient
    position = np.unravel_index(int(bad.isfinite().view(torch.uint8).argmin()), tuple(bad.shape))
    for dimension, index in enumerate(map(int, position)):
        if _nbytes(call) <= SMALL_ENOUGH_BYTES:
            break
        slices = {
            id(each): piece
            for each in tensors_in([call.args, call.kwargs])
            if (piece := _slice(each, bad.shape, dimension, index)) is not None
        }
        # Sizes may be equal by chance, as in a product of square matrices.
        for chosen in [slices, *({key: piece} for key, piece in slices.items())]:
            smaller = _with(call, chosen)
            if is_pointwise or _is_still_bad(smaller):
                call, gradient = smaller, None if gradient is None else gradient.narrow(dimension, index, 1)
                break
    return call, gradient


def _slice(tensor: Tensor, shape: torch.Size, dimension: int, index: int) -> Tensor | None:
    """Shapes are matched from the right, as in broadcasting, but from the left for what a reduction was given."""
    own = dimension - max(0, len(shape) - tensor.dim())
    if own < 0 or tensor.shape[own] != shape[dimension]:
        return None
    piece = tensor.detach().narrow(own, index, 1).contiguous()
    piece.requires_grad = tensor.requires_grad
    return piece


def _with(call: MadeCall, slices: dict[int, Tensor]) -> MadeCall:
    args, kwargs = with_tensors((call.args, call.kwargs), lambda each: slices.get(id(each), each))
    return call._replace(args=args, kwargs=kwargs)


def _is_still_bad(call: MadeCall) -> bool:
    try:
        return measure(call.function(*call.args, **call.kwargs)).nonfinite
    except RuntimeError, IndexError:
        return False


def _nbytes(call: MadeCall) -> int:
    return sum(each.nbytes for each in tensors_in([call.args, call.kwargs]))
