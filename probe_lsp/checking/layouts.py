"""The ways in which a tensor's elements may lie in memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

CONTIGUOUS = "contiguous"
LAYOUTS = (CONTIGUOUS, "transposed", "stepped", "sliced", "offset", "expanded", "permuted", "channels last")
# What the backward pass of a sum hands on.
GRADIENT_LAYOUTS = (*LAYOUTS, "one value")
# Elements after a tensor's last, where a kernel that overruns it is seen to read or write.
_MARGIN = 64


class Placement(NamedTuple):
    strides: tuple[int, ...]
    offset: int = 0


def placement(layout: str, shape: tuple[int, ...]) -> Placement:
    """A layout that makes no sense for so few dimensions is the nearest that does."""
    # From the outermost in memory to the innermost.
    order, sizes = list(range(len(shape))), [max(1, size) for size in shape]
    if layout == "permuted" and len(shape) > 2:
        order[-3], order[-2] = order[-2], order[-3]
    elif layout == "channels last" and len(shape) > 2:
        order.append(order.pop(1))
    elif layout in ("transposed", "permuted", "channels last"):
        order[-2:] = reversed(order[-2:])
    elif layout == "sliced" and shape:
        sizes[-1] *= 2
    strides, stride = [0] * len(shape), {"stepped": 2, "one value": 0}.get(layout, 1)
    for dimension in reversed(order):
        strides[dimension], stride = stride, stride * sizes[dimension]
    if layout == "expanded" and shape:
        strides[0] = 0
    return Placement(tuple(strides), 3 if layout == "offset" else 0)


def as_it_will_be(values: Tensor, place: Placement) -> Tensor:
    """Along a stride of 0, the first value stands for all."""
    return _distinct(values, place).expand(values.shape).contiguous()


def laid_out(values: Tensor, place: Placement) -> tuple[Tensor, Tensor]:
    """A copy, and all of the memory that it lies in. What lies between and after its elements is NaN, or 1."""
    span = sum(stride * max(0, size - 1) for stride, size in zip(place.strides, values.shape, strict=True)) + 1
    filler = math.nan if values.is_floating_point() or values.is_complex() else 1
    memory = torch.full((place.offset + span + _MARGIN,), filler, dtype=values.dtype, device=values.device)
    # With memory of its own to torch's eyes, as a leaf that is no view has.
    tensor = memory.new_empty(0).set_(memory.untyped_storage(), place.offset, values.shape, place.strides)
    _distinct(tensor, place).copy_(_distinct(values, place))
    return tensor, memory


def _distinct(tensor: Tensor, place: Placement) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in place.strides)]
