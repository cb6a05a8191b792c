"""Values drawn to match a tensor's recorded statistics, for a call whose own tensors were not saved."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe_lsp.trace.records import Operand


def draw_like(recorded: Operand, shape: tuple[int, ...], random: np.random.Generator, shuffle: bool) -> NDArray[Any]:
    """With the recorded range, mean and spread, and the same shares of NaN, infinities and zeros.

    Unless they are shuffled those come first, where they meet another tensor's, as in 0/0, and fill whole rows.
    A complex number is a pair, in a last dimension of 2.
    """
    pair = (2,) if "complex" in recorded.dtype else ()
    count, stats = math.prod(shape + pair), recorded.stats
    is_float = "float" in recorded.dtype or bool(pair)
    if not all(map(math.isfinite, stats[4:])):
        # It was not measured, and so is most likely a weight.
        values = random.standard_normal(count) * is_float / math.sqrt(max(1, math.prod(shape[1:])))
    else:
        total = max(1, math.prod(recorded.shape + pair))
        counts = {math.nan: stats.nan, math.inf: stats.posinf, -math.inf: stats.neginf, 0.0: stats.zero}
        shares = [math.ceil(min(max(each / total, 0), 1) * count) for each in counts.values()]
        special = np.repeat(list(counts), shares)[:count]
        values = np.concatenate([special, _ordinary(recorded, total, count - len(special), random)])
        if shuffle:
            random.shuffle(values)
    if not is_float:
        values = np.nan_to_num(values).clip(-(2.0**62), 2.0**62).round().astype(np.int64)
    elif recorded.dtype not in ("float64", "complex128"):
        values = values.astype(np.float32)
    return values.reshape(shape + pair)


def _ordinary(recorded: Operand, total: int, count: int, random: np.random.Generator) -> NDArray[np.float64]:
    """The finite elements other than 0. A beta distribution can have any mean and variance within any range."""
    stats = recorded.stats
    width, finite = stats.max - stats.min, total - stats.nan - stats.inf
    if not 0 < width < math.inf or finite - stats.zero < 1 or not math.isfinite(stats.mean + stats.norm):
        return np.full(count, stats.max if math.isfinite(stats.max) else 0.0)
    mean = stats.mean * finite / (finite - stats.zero)
    rms = stats.norm / math.sqrt(finite - stats.zero)
    centre = min(max((mean - stats.min) / width, 1e-6), 1 - 1e-6)
    variance = (rms - mean) / width * ((rms + mean) / width)
    # The recorded norm is too coarse to tell the spread of values that lie far from 0.
    if not 0 < variance < math.inf or width < abs(mean) * 1e-2:
        variance = centre * (1 - centre) / 9
    concentration = min(max(centre * (1 - centre) / variance - 1, 1e-2), 1e9)
    values = stats.min + width * random.beta(centre * concentration, (1 - centre) * concentration, count)
    ends = [end for end in (stats.min, stats.max) if end][:count]
    values[: len(ends)] = ends
    return values
