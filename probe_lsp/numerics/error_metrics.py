"""How far a tensor is from a reference: the one set of metrics for perturbation, checks and comparisons.

A NaN agrees with a NaN, and an infinity with the same infinity. Such elements are left out of every figure.
Any other pair with a non-finite member is a mismatch, and makes every error infinite. No figure is ever NaN.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Elements at a time, which bounds the memory of the wide copies and keeps a CPU's in its cache.
_CPU_CHUNK = 1 << 16
_DEVICE_CHUNK = 1 << 23
_WIDE = (torch.float64, torch.complex128)
# Norms are kept divided by this, and sums by its square, so that one of numbers near float64's largest is finite.
_HEADROOM = 2.0**24


class ErrorMetrics(NamedTuple):
    """`relative` is norm-wise. A relative error against a reference of zero is 0 or infinite."""

    relative: float = 0.0
    largest_relative: float = 0.0
    largest_absolute: float = 0.0
    # The largest error in units of the dtype's spacing at the reference, which for an integer is 1.
    ulps: float = 0.0
    # Of the elements that are finite in both: 1 if both are zero there, 0 if only one is.
    cosine: float = 1.0
    bits_lost: float = 0.0
    mse: float = 0.0
    nonfinite_mismatches: int = 0
    # The sum of the errors' magnitudes over that of the reference's.
    relative_absolute: float = 0.0


@functools.cache
def significant_bits(dtype: torch.dtype) -> int:
    if dtype is torch.bool:
        return 1
    if not (dtype.is_floating_point or dtype.is_complex):
        return 8 * dtype.itemsize - dtype.is_signed
    # Found by trial, since `torch.finfo` is a bit too hopeful about float8_e5m2fnuz.
    candidates = torch.tensor([1 + 2.0**-bit for bit in range(1, 53)], dtype=torch.float64, device="cpu")
    return 1 + int((candidates.to(dtype.to_real()).double() == candidates).sum())


def widened(tensor: Tensor) -> Tensor:
    """In float64, or complex128, on the CPU."""
    return tensor.cpu().to(_WIDE[tensor.is_complex()])


def unit_roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding a number in the dtype's normal range to it."""
    return 2.0 ** -significant_bits(dtype)


def bits_lost(relative: float, dtype: torch.dtype) -> float:
    """How many of the dtype's significant bits a relative error spoils: none for one rounding, all from 1 up."""
    return max(0.0, significant_bits(dtype) + math.log2(min(relative, 1.0))) if relative else 0.0


def relative_error(actual: Tensor, reference: Tensor) -> float:
    """Only the norm-wise error, several times faster than `error_metrics`."""
    actual, reference = _aligned(actual, reference)
    dtypes = (actual.dtype, reference.dtype)
    if actual.numel() and all(each.is_floating_point for each in dtypes):
        wide = torch.float64 if torch.float64 in dtypes else torch.float32
        sums = []
        for ours, theirs in _chunks(actual, reference):
            theirs = theirs.to(wide)
            difference = ours.to(wide, copy=True).sub_(theirs)
            sums += [difference.dot(difference), theirs.dot(theirs)]
        squares = torch.stack(sums).tolist()
        error, size = sum(squares[::2]), sum(squares[1::2])
        # Otherwise a square has overflowed or vanished, or an element is not finite.
        least = math.sqrt(torch.finfo(wide).tiny)
        if least < size < math.inf and error < math.inf:
            return math.sqrt(error) / math.sqrt(size)
    return error_metrics(actual, reference).relative


def error_metrics(actual: Tensor, reference: Tensor, dtype: torch.dtype | None = None) -> ErrorMetrics:
    """ULPs and bits are those of `dtype`, by default `actual`'s. The shapes must be equal, or it is a ValueError."""
    actual, reference = _aligned(actual, reference)
    dtype = dtype or actual.dtype
    parts = [_measure(ours, theirs, dtype) for ours, theirs in _chunks(actual, reference) if ours.numel()]
    error, our_size, size = (math.hypot(*[part.norms[which] for part in parts]) for which in range(3))
    if our_size and size:
        cosine = sum(part.cosine * (part.norms[1] / our_size) * (part.norms[2] / size) for part in parts)
        cosine = max(-1.0, min(1.0, cosine))
    else:
        cosine = float(our_size == size)
    if mismatches := sum(part.mismatches for part in parts):
        inf = math.inf
        return ErrorMetrics(inf, inf, inf, inf, cosine, bits_lost(inf, dtype), inf, mismatches, inf)
    largest_relative, largest_absolute, ulps = (max([0.0] + [part.largest[n] for part in parts]) for n in range(3))
    if not largest_absolute:
        return ErrorMetrics()
    relative = _ratio(error, size)
    rms = error * _HEADROOM / math.sqrt(sum(part.finite for part in parts))
    total_error, total = (sum(part.sums[which] for part in parts) for which in range(2))
    largest = (largest_relative, largest_absolute, ulps)
    return ErrorMetrics(
        relative, *largest, cosine, bits_lost(relative, dtype), rms * rms, 0, _ratio(total_error, total)
    )


def _ratio(error: float, size: float) -> float:
    return error / size if size and error < math.inf else math.inf


class _Part(NamedTuple):
    """One chunk. `norms`: of the difference, the actual, the reference. `largest`: relative, absolute, ULPs."""

    finite: int
    mismatches: int
    norms: tuple[float, float, float]
    cosine: float
    largest: list[float]
    # Of the magnitudes of the difference and the reference.
    sums: list[float]


def _measure(actual: Tensor, reference: Tensor, dtype: torch.dtype) -> _Part:
    wide = _WIDE[actual.is_complex() or reference.is_complex()]
    ours, theirs = actual.to(wide), reference.to(wide)
    finite = ours.isfinite() & theirs.isfinite()
    agree = finite | (ours == theirs) | (ours.isnan() & theirs.isnan())
    ours, theirs = ours.where(finite, 0), theirs.where(finite, 0)
    are_integers = not any(each.is_floating_point() or each.is_complex() for each in (actual, reference))
    difference = _integer_difference(actual, reference) if are_integers else ours - theirs
    error, size = difference.abs(), theirs.abs()
    largest = [(error / size).where(error > 0, 0).max(), error.max(), (error / _spacing(size, dtype)).max()]
    (our_norm, our_direction), (norm, direction) = _norm_and_direction(ours), _norm_and_direction(theirs)
    return _Part(
        int(finite.sum()),
        int((~agree).sum()),
        (_norm_and_direction(difference)[0], our_norm, norm),
        float(torch.vdot(our_direction, direction).real),
        torch.stack(largest).tolist(),
        [float((each / _HEADROOM**2).sum()) for each in (error, size)],
    )


def _integer_difference(actual: Tensor, reference: Tensor) -> Tensor:
    """Right even where float64 cannot tell the two apart."""
    rough = actual.double() - reference.double()
    return (actual.long() - reference.long()).double().where(rough.abs() < 2.0**62, rough)


def _norm_and_direction(values: Tensor) -> tuple[float, Tensor]:
    largest = float(values.abs().max())
    if not 0 < largest < math.inf:
        return largest, values
    scaled = values / largest
    norm = float(torch.linalg.vector_norm(scaled))
    return largest / _HEADROOM * norm, scaled / norm


def _spacing(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.ones_like(magnitudes)
    exponents = torch.frexp(magnitudes.clamp_min(torch.finfo(dtype).tiny)).exponent
    return torch.exp2(exponents.double() - significant_bits(dtype))


def _aligned(actual: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    if actual.shape != reference.shape:
        raise ValueError(f"the shape is {list(actual.shape)}, and the reference's is {list(reference.shape)}")
    # Apple's GPUs have no float64.
    device = "cpu" if reference.is_mps else reference.device
    return _dense(actual).to(device), _dense(reference).to(device)


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.dequantize() if tensor.is_quantized else tensor


def _chunks(actual: Tensor, reference: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    size = _CPU_CHUNK if reference.is_cpu else _DEVICE_CHUNK
    return zip(actual.reshape(-1).split(size), reference.reshape(-1).split(size), strict=True)
