"""The sums from which statistics follow, and the route to them that works on any device."""

import math
from collections.abc import Sequence

import torch

from probe_lsp.trace.stats import Stats

# Moments of the finite elements: min, max, sum, norm; then counts of NaN, +Inf, -Inf and zero.
Moments = Sequence[float]
NO_ELEMENTS: Moments = (math.inf, -math.inf, 0.0, 0.0, 0, 0, 0, 0)

# Bounds what the conversion to float64 allocates.
_DEVICE_CHUNK = 1 << 22


def to_stats(moments: Moments, elements: int, repeat: int = 1, implicit_zeros: int = 0) -> Stats:
    low, high, total, norm, nan, posinf, neginf, zero = moments
    if repeat != 1:
        elements, total, norm = elements * repeat, total * repeat, norm * math.sqrt(repeat)
        nan, posinf, neginf, zero = nan * repeat, posinf * repeat, neginf * repeat, zero * repeat
    if implicit_zeros:
        elements, zero, low, high = elements + implicit_zeros, zero + implicit_zeros, min(low, 0.0), max(high, 0.0)
    finite = elements - nan - posinf - neginf
    if not finite:
        return Stats(math.nan, math.nan, math.nan, math.nan, nan, posinf, neginf, zero)
    # Only a sum of float64 can overflow, and its mean is then not known.
    return Stats(low, high, total / finite if total - total == 0 else math.nan, norm, nan, posinf, neginf, zero)


def combine(parts: Sequence[Moments]) -> Moments:
    lows, highs, totals, norms, *counts = zip(NO_ELEMENTS, *parts, strict=True)
    return (min(lows), max(highs), sum(totals), math.hypot(*norms), *map(sum, counts))


def device_moments(values: torch.Tensor) -> list[torch.Tensor]:
    """Moments of each chunk, left on the device; nothing here waits for it."""
    return [exact_moments(chunk) for chunk in torch.split(values, _DEVICE_CHUNK) if chunk.numel()]


def exact_moments(values: torch.Tensor) -> torch.Tensor:
    wide = values.to(torch.float32 if values.is_mps else torch.float64)
    finite = wide.nan_to_num(0.0, 0.0, 0.0)
    low = wide.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = wide.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    peak = finite.abs().amax().clamp_min(torch.finfo(wide.dtype).tiny)
    norm = (finite / peak).square().sum().sqrt() * peak
    counts = [mask.sum().to(wide.dtype) for mask in (wide.isnan(), wide.isposinf(), wide.isneginf(), wide == 0)]
    return torch.stack([low, high, finite.sum(), norm, *counts])
