"""The guard's measurement: one number a tensor, which is finite exactly when the tensor is."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import is_readable_as_it_is
from probe_lsp.numerics.kernel_queue import KernelQueue, kernel_runs_on
from probe_lsp.numerics.on_cpu import cpu_norm
from probe_lsp.numerics.statistics import StatsBatch
from probe_lsp.trace.stats import Stats


class Norms:
    """Starts measuring at once. A scalar gives its value, with its sign, and a missing tensor gives 0."""

    def __init__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        self._norms = [0.0] * len(tensors)
        self._queue: KernelQueue | None = None
        self._queued: list[int] = []
        self._others: list[tuple[int, bool]] = []
        with internals.unobserved():
            self._start(tensors)

    def _start(self, tensors: Sequence[torch.Tensor | None]) -> None:
        on_gpu: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        gpu = -1
        for position, tensor in enumerate(tensors):
            if tensor is None:
                continue
            if is_readable_as_it_is(tensor):
                if tensor.is_cpu:
                    norm = cpu_norm(tensor)
                    # Infinite or NaN may only mean that the squares overflowed.
                    if norm - norm == 0:
                        self._norms[position] = norm
                        continue
                elif tensor.is_cuda:
                    if gpu < 0 and kernel_runs_on(tensor.device):
                        gpu, self._queue = tensor.get_device(), KernelQueue(tensor.device)
                    if tensor.get_device() == gpu:
                        on_gpu.append(tensor)
                        self._queued.append(position)
                        continue
            others.append(tensor)
            self._others.append((position, tensor.dim() == 0))
        if self._queue:
            self._scalars = [row for row, tensor in enumerate(on_gpu) if not tensor.dim()]
            self._queue.launch(on_gpu)
            self._queue.send()
        self._batch = StatsBatch() if others else None
        if self._batch:
            for tensor in others:
                self._batch.add(tensor)
            self._batch.send()
        self._on_device = bool(on_gpu or (others and not all(tensor.is_cpu for tensor in others)))

    def is_ready(self) -> bool:
        """Whether `read` is known not to wait for a device."""
        return not self._on_device or (self._batch is None and self._queue is not None and self._queue.has_arrived())

    def read(self) -> list[float]:
        if self._queue:
            with internals.unobserved():
                moments = self._queue.read()
            norms = moments[:, 3]
            norms[self._scalars] = moments[self._scalars, 2]
            if moments[:, 4:7].any():
                norms[moments[:, 5] + moments[:, 6] > 0] = np.inf
                norms[moments[:, 4] > 0] = np.nan
            for position, norm in zip(self._queued, norms.tolist(), strict=True):
                self._norms[position] = norm
        if self._batch:
            for (position, is_scalar), stats in zip(self._others, self._batch.read(), strict=True):
                self._norms[position] = _norm_from(stats, is_scalar)
        self._queue, self._batch, self._on_device = None, None, False
        return self._norms


def _norm_from(stats: Stats, is_scalar: bool) -> float:
    if stats.nonfinite:
        return math.nan if stats.nan else math.inf
    if math.isnan(stats.norm):
        return 0.0
    return stats.mean if is_scalar else min(stats.norm, np.finfo(np.float64).max.item())


def nonfinite_positions(norms: Sequence[float]) -> list[int]:
    if math.isfinite(sum(norms)):
        return []
    return [position for position, norm in enumerate(norms) if not math.isfinite(norm)]
