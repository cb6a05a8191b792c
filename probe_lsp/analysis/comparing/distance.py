"""How far apart two tensors are, as far as their statistics and spots show it, and how far rounding may put them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from probe_lsp.trace.stats import Stats

FLOAT32 = 2.0**-24
TF32 = 2.0**-11
# The error of tensors that differ only by their checksums.
BITS_ONLY = 1e-12
# A trace holds 32-bit floats, so it shows nothing finer.
_ROUNDOFFS = {
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "complex32": 2.0**-11,
    "float8_e4": 2.0**-4,
    "float8_e5": 2.0**-3,
}
# -1e4 in bfloat16. From here down a number is a mask's "never", whichever the program chose.
HIGHEST_MASK_VALUE = -9984.0
_SLACK_IN_A_MASKED_SHARE = 2.0**-7


class Seen(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    stats: Stats
    spots: tuple[float, ...] | None = None

    @property
    def rms(self) -> float:
        """0 if it is not known."""
        rms = self.stats.norm / math.sqrt(_count(self.shape) or 1)
        return rms if rms == rms else 0.0


def roundoff(dtype: str) -> float:
    """0 for integers and booleans."""
    return _ROUNDOFFS.get(dtype[:9], FLOAT32 if "float" in dtype or "complex" in dtype else 0.0)


def relative(one: float, other: float) -> float:
    """0 for two NaN, and infinite if only one of the two is finite."""
    if one == other or (one != one and other != other):
        return 0.0
    return abs(one - other) / max(abs(one), abs(other)) if math.isfinite(one) and math.isfinite(other) else math.inf


def distance(one: Seen, other: Seen) -> float:
    """An estimate of the norm-wise relative error. NaN if nothing is known, and infinite for other sizes."""
    count = _count(one.shape)
    if count != _count(other.shape):
        return math.inf
    a, b = one.stats, other.stats
    has_spots, has_stats = bool(one.spots and other.spots), a.nan == a.nan and b.nan == b.nan
    if not has_stats:
        return between_spots(one.spots, other.spots, 0.0) if has_spots else math.nan
    if a == b and (one.spots == other.spots or not has_spots):
        return 0.0
    if bool(a.nan) != bool(b.nan) or bool(a.posinf) != bool(b.posinf):
        return math.inf
    if is_masked(a) and is_masked(b):
        return _between_masked(one, other, count)
    if bool(a.neginf) != bool(b.neginf):
        return math.inf
    rms = max(one.rms, other.rms)
    errors = [between_spots(one.spots, other.spots, rms)]
    if (peak := max(a.peak, b.peak)) > 0:
        errors += [abs(a.min - b.min) / peak, abs(a.max - b.max) / peak]
    if rms:
        # The statistics are sums themselves, and their own rounding depends on the route that took them.
        slack = 4 * FLOAT32 * (math.sqrt(count) if roundoff(one.dtype) else 1)
        sums = (abs(a.mean - b.mean) / rms, abs(a.norm - b.norm) / rms / math.sqrt(count or 1))
        errors += [each for each in sums if each > slack]
    return max(each for each in errors if each == each)


def is_masked(stats: Stats) -> bool:
    return stats.neginf > 0 or (stats.min <= HIGHEST_MASK_VALUE and stats.max < -stats.min / 100)


def _count(shape: tuple[int, ...]) -> float:
    return abs(math.prod(map(float, shape)))


def _between_masked(one: Seen, other: Seen, count: float) -> float:
    """Which elements are masked counts, and so do the others' values, but not the value that masks."""
    a, b = one.stats, other.stats
    peak = max((abs(each.max) for each in (a, b) if each.max > HIGHEST_MASK_VALUE), default=0.0)
    errors = [abs(a.max - b.max) / peak if peak else 0.0]
    if one.spots and other.spots:
        pairs = [pair for pair in zip(one.spots, other.spots, strict=True) if max(pair) > HIGHEST_MASK_VALUE]
        errors.append(between_spots([each for each, _ in pairs], [each for _, each in pairs], peak / 4))
    gap = relative(_masked_share(a, count), _masked_share(b, count))
    if gap < math.inf and gap > (0 if a.neginf and b.neginf else _SLACK_IN_A_MASKED_SHARE):
        errors.append(math.sqrt(gap))
    return max((each for each in errors if each == each), default=0.0)


def _masked_share(stats: Stats, count: float) -> float:
    if stats.neginf:
        # A dump does not count them.
        return stats.neginf / count if stats.neginf >= 1 and count else math.nan
    return stats.mean / stats.min


def between_spots(one: Sequence[float] | None, other: Sequence[float] | None, rms: float) -> float:
    if not one or not other or one == other:
        return 0.0
    difference = math.dist(one, other)
    if not math.isfinite(difference):
        pairs = [pair for pair in zip(one, other, strict=True) if relative(*pair) or math.isfinite(pair[0])]
        if any(relative(*pair) == math.inf for pair in pairs):
            return math.inf
        one, other = [each for each, _ in pairs], [each for _, each in pairs]
        difference = math.dist(one, other)
    return difference and difference / max(rms * math.sqrt(len(one)), math.hypot(*one), math.hypot(*other))
