"""The errors between saved tensors: one pair from two runs, or all of two checkpoints."""

import math
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from probe_lsp.analysis.comparing.checkpoints import Entry
from probe_lsp.analysis.comparing.forward import Exact
from probe_lsp.analysis.comparing.names import bare, by_name
from probe_lsp.analysis.comparing.trails import Stored
from probe_lsp.errors import TraceError
from probe_lsp.numerics.error_metrics import error_metrics
from probe_lsp.numerics.flat import dtype_name
from probe_lsp.numerics.saved_tensors import Value, load_values


def measure_saved(theirs: Stored, ours: Stored) -> Exact | None:
    """Raises TraceError. None if the two cannot be laid over each other."""
    before, after = (next(iter(load_values(*each).values()), None) for each in (theirs, ours))
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and before.numel() == after.numel()):
        return None
    metrics = error_metrics(after.reshape(before.shape), before)
    words = (
        f"in the saved tensors, the largest error is {metrics.largest_absolute:.3g} and the cosine {metrics.cosine:.6g}"
    )
    return Exact(math.inf if metrics.nonfinite_mismatches else min(metrics.relative, 2.0), words)


def checkpoint_entries(reference: list[Path], target: list[Path]) -> Iterator[Entry]:
    """Each side is one file, or the shards of one checkpoint."""
    sides = [
        {bare(name): value for file in files for name, value in load_values(file).items()}
        for files in (reference, target)
    ]
    for files, values in zip((reference, target), sides, strict=True):
        if not any(isinstance(each, Tensor) for each in values.values()):
            raise TraceError(f"{files[0]} holds no tensors")
    for name, (before, after) in by_name(*sides).items():
        entry = Entry(name, _described(before), _described(after))
        if isinstance(before, Tensor) and isinstance(after, Tensor):
            entry = entry._replace(dtypes=(dtype_name(before), dtype_name(after)), error=math.inf)
            if before.shape == after.shape:
                metrics = error_metrics(after, before)
                entry = entry._replace(error=metrics.relative, largest=metrics.largest_absolute, cosine=metrics.cosine)
        yield entry._replace(is_tensor=isinstance(before, Tensor) or isinstance(after, Tensor))


def _described(value: Value | None) -> str | None:
    if value is None:
        return None
    return f"{dtype_name(value)}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)[:80]
