"""Statistics on the CPU: by Numba's kernel where loading it pays, else by the fastest of torch's reductions."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from probe_lsp.numerics.moments import NO_ELEMENTS, Moments, combine, exact_moments

# Small enough to stay in the cache between passes, and to bound what a conversion allocates.
_CHUNK = 1 << 20
# Outside these, squares overflow or lose digits in float32.
_SMALLEST_SAFE_PEAK, _LARGEST_SAFE_PEAK = 1e-15, 1e15
_NEED_DOUBLE = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)
# torch's threads beat the kernel's one on a large tensor, given enough of them.
_MOST_THREADS_FOR_THE_KERNEL = 6

Kernel = Callable[[int, int], tuple[float, float, float, float, float]]


@functools.cache
def load_kernel() -> Kernel | None:
    """None unless Numba is installed, and works with this NumPy."""
    try:
        from probe_lsp.numerics.numba_kernel import scan
    except Exception:
        return None
    return scan  # type: ignore[no-any-return]


def scan_float32(values: Tensor, kernel: Kernel) -> Moments | None:
    """Of a contiguous tensor, without any torch operator; None if its values are out of the ordinary."""
    count = values.numel()
    if count > _CHUNK // 4 and torch.get_num_threads() > _MOST_THREADS_FOR_THE_KERNEL:
        return None
    low, high, total, squares, zeros = kernel(values.data_ptr(), count)
    if squares < math.inf and (zeros == count or max(-low, high) > _SMALLEST_SAFE_PEAK):
        return (low, high, total, math.sqrt(squares), 0, 0, 0, zeros)
    return None


def cpu_moments(values: Tensor, kernel: Kernel | None = None) -> Moments:
    """`values` is contiguous."""
    count = values.numel()
    if not count:
        return NO_ELEMENTS
    if count == 1 and 0 < abs(only := float(values.item())) < math.inf:
        return (only, only, only, abs(only), 0, 0, 0, 0)
    values = values.flatten()
    if count > _CHUNK:
        return combine([cpu_moments(chunk, kernel) for chunk in torch.split(values, _CHUNK)])
    if values.dtype is not torch.float32:
        values = values.to(torch.float64 if values.dtype in _NEED_DOUBLE else torch.float32)
    if kernel and values.dtype is torch.float32 and (moments := scan_float32(values, kernel)):
        return moments
    lowest, highest = values.aminmax()
    low, high = lowest.item(), highest.item()
    if low == high == 0:
        return (0.0, 0.0, 0.0, 0.0, 0, 0, 0, count)
    # A NaN fails this test too.
    if not _SMALLEST_SAFE_PEAK < max(-low, high) < _LARGEST_SAFE_PEAK:
        return exact_moments(values).tolist()
    # torch's own count branches on every element, which makes it 40 times slower on a ReLU's output.
    zeros = count - int(np.count_nonzero(values.bool().numpy())) if low <= 0 <= high else 0
    return (low, high, values.sum().item(), math.sqrt(values.dot(values).item()), 0, 0, 0, zeros)


def cpu_norm(values: Tensor) -> float:
    """Of a contiguous tensor, in its own precision: Inf may only be an overflow. A scalar keeps its sign."""
    dimensions = values.dim()
    if not dimensions:
        return values.item()
    if values.dtype is not torch.float32:
        return float(torch.linalg.vector_norm(values).item())
    if dimensions > 1:
        values = values.flatten()
    # BLAS is more than twice as fast as torch's own norm.
    return math.sqrt(values.dot(values).item())
