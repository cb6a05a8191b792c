"""The kinds of values that a kernel is tried on. Each is there for the bugs that only it brings out."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from probe_lsp.numerics.error_metrics import significant_bits

Maker = Callable[[Tensor, Tensor, torch.dtype], Tensor]


def _with_first(values: Tensor, chosen: Tensor, value: float) -> Tensor:
    """`value` where chosen, and in one place at least."""
    values = values.masked_fill(chosen, value)
    if values.numel() and not chosen.any():
        values.view(-1)[values.numel() // 2] = value
    return values


def _with_zeros(normal: Tensor, uniform: Tensor, dtype: torch.dtype) -> Tensor:
    values = _with_first(normal, uniform < 0.3, 0.0)
    if values.dim() > 1 and values.numel():
        values.view(-1, values.shape[-1])[0] = 0
    return values


def _rows_apart(normal: Tensor, uniform: Tensor, dtype: torch.dtype) -> Tensor:
    return normal + 400 * (uniform[..., :1] - 0.5) if normal.dim() else normal


# Each takes standard normal and uniform values, in float64.
KINDS: dict[str, Maker] = {
    "normal": lambda normal, uniform, dtype: normal,
    "positive": lambda normal, uniform, dtype: uniform + 0.5,
    "between 0 and 1": lambda normal, uniform, dtype: 0.05 + 0.9 * uniform,
    "above 1": lambda normal, uniform, dtype: 1.1 + uniform,
    "negative": lambda normal, uniform, dtype: -1 - 10 * normal.abs(),
    "far below 0": lambda normal, uniform, dtype: normal - 200,
    "all equal": lambda normal, uniform, dtype: torch.full_like(normal, 1.1),
    "partly 0": _with_zeros,
    "all 0": lambda normal, uniform, dtype: torch.zeros_like(normal),
    "multiples of 0.5": lambda normal, uniform, dtype: (4 * normal).round() / 2,
    "around 1e-3": lambda normal, uniform, dtype: normal * 1e-3,
    "around 1e-6": lambda normal, uniform, dtype: normal * 1e-6,
    "around 10": lambda normal, uniform, dtype: normal * 10,
    "around 300": lambda normal, uniform, dtype: normal * 300,
    "huge": lambda normal, uniform, dtype: normal * min(1e6, torch.finfo(dtype).max / 8),
    "with a mean far from 0": lambda normal, uniform, dtype: normal + 2 ** (significant_bits(dtype) / 2 - 1),
    "with outliers": lambda normal, uniform, dtype: _with_first(normal, uniform < 0.01, 1000.0),
    "in rows far apart": _rows_apart,
    "near the largest": lambda normal, uniform, dtype: normal.sign() * (0.1 + 0.8 * uniform) * torch.finfo(dtype).max,
    "near the smallest": lambda normal, uniform, dtype: normal * torch.finfo(dtype).tiny * 4,
    "partly -Inf": lambda normal, uniform, dtype: _with_first(normal, uniform < 0.1, -math.inf),
    "partly NaN": lambda normal, uniform, dtype: _with_first(normal, uniform < 0.02, math.nan),
}
PLAIN = ("normal", "positive", "between 0 and 1", "above 1")
# Sums and products of these leave the range in any honest kernel that is not elementwise.
AT_THE_LIMITS = ("near the largest", "near the smallest")
# Their squares do not fit float16.
FAR_FROM_ONE = ("far below 0", "around 300", "huge", "with outliers", "in rows far apart", "around 1e-3", "around 1e-6")
# An absolute tolerance means nothing on the others.
OF_UNIT_SIZE = (*PLAIN, "all equal", "partly 0", "all 0", "multiples of 0.5", "partly -Inf", "partly NaN")
EXACT, MASKED = "multiples of 0.5", "partly -Inf"


def floats(
    kind: str, shape: tuple[int, ...], dtype: torch.dtype, low: float, high: float, generator: torch.Generator
) -> Tensor:
    if dtype.is_complex:
        parts = (floats(kind, shape, dtype.to_real(), low, high, generator) for _ in range(2))
        return torch.complex(*parts)
    normal = torch.randn(shape, generator=generator, device="cpu").double()
    uniform = torch.rand(shape, generator=generator, device="cpu").double()
    values, limits = KINDS[kind](normal, uniform, dtype), torch.finfo(dtype)
    if math.isfinite(high):
        values = low + uniform * (high - low) if kind in PLAIN else values.nan_to_num().clamp(low, high)
    elif math.isfinite(low):
        values = values.nan_to_num(1.0, 1.0, 1.0).abs().clamp_min(limits.tiny)
    return values.clamp(limits.min, limits.max).where(values.isfinite(), values).to(dtype)


def integers(shape: tuple[int, ...], dtype: torch.dtype, low: float, high: float, generator: torch.Generator) -> Tensor:
    """Both ends are included."""
    if dtype is torch.bool:
        return torch.rand(shape, generator=generator, device="cpu") < 0.6
    limits = torch.iinfo(dtype)
    first = max(limits.min, math.ceil(low) if math.isfinite(low) else -100)
    last = min(limits.max, 2**62, math.floor(high) if math.isfinite(high) else 100)
    return torch.randint(first, max(first, last) + 1, shape, generator=generator, device="cpu").to(dtype)
