"""Statistics on the CPU: NumPy for small tensors, where a call's overhead counts, and torch's threads for large ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probe_lsp.numerics.moments import NO_ELEMENTS, Moments, combine, exact_moments

# Small enough to stay in the cache between passes, and to bound what a conversion allocates.
_CHUNK = 1 << 20
_LARGEST_FOR_ONE_THREAD = 100_000
# Outside these, squares overflow or lose digits in float32.
_SMALLEST_SAFE_PEAK, _LARGEST_SAFE_PEAK = 1e-15, 1e15
_NEED_DOUBLE = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)
_TYPE_CODES = {torch.float32: np.dtype("f4").str, torch.float64: np.dtype("f8").str}
_ONES = np.ones(_LARGEST_FOR_ONE_THREAD, np.float32)


class _Memory:
    """Shows NumPy a contiguous tensor. `Tensor.numpy` would forbid the program ever to resize it."""

    __slots__ = ("__array_interface__",)

    def __init__(self, tensor: Tensor) -> None:
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), True),
            "shape": (tensor.numel(),),
            "typestr": _TYPE_CODES[tensor.dtype],
        }


def cpu_moments(values: Tensor) -> Moments:
    """`values` is contiguous."""
    count = values.numel()
    if count > _CHUNK:
        return combine([cpu_moments(chunk) for chunk in torch.split(values.view(-1), _CHUNK)])
    if not count:
        return NO_ELEMENTS
    if values.dtype is not torch.float32:
        values = values.to(torch.float64 if values.dtype in _NEED_DOUBLE else torch.float32)
    if count == 1 and 0 < abs(only := values.item()) < math.inf:
        return (only, only, only, abs(only), 0, 0, 0, 0)
    array: Any = np.asarray(_Memory(values)) if count <= _LARGEST_FOR_ONE_THREAD else None
    if array is None:
        low, high = (each.item() for each in values.aminmax())
    else:
        low, high = array.item(array.argmin()), array.item(array.argmax())
    if low == high == 0:
        return (0.0, 0.0, 0.0, 0.0, 0, 0, 0, count)
    # A NaN fails this test too.
    if not _SMALLEST_SAFE_PEAK < max(-low, high) < _LARGEST_SAFE_PEAK:
        return exact_moments(values).tolist()
    has_zeros = low <= 0 <= high
    if array is not None:
        total, squares = float(np.vdot(array, _ONES[:count])), float(np.vdot(array, array))
        zeros = np.count_nonzero(array == 0) if has_zeros else 0
    else:
        flat = values.view(-1)
        total, squares = flat.sum().item(), flat.dot(flat).item()
        # torch's own count branches on every element, which makes it 40 times slower on a ReLU's output.
        zeros = count - np.count_nonzero(flat.bool().numpy()) if has_zeros else 0
    return (low, high, total, math.sqrt(squares), 0, 0, 0, int(zeros))


def cpu_norm(values: Tensor) -> float:
    """Of a contiguous tensor, in its own precision: what is not finite may only have overflowed."""
    if values.dtype is not torch.float32:
        return float(torch.linalg.vector_norm(values).item())
    # BLAS is more than twice as fast as torch's own norm.
    if values.numel() <= 2 * _LARGEST_FOR_ONE_THREAD:
        array = np.asarray(_Memory(values))
        return math.sqrt(np.vdot(array, array))
    flat = values.view(-1)
    return math.sqrt(flat.dot(flat).item())
