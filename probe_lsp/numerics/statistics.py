"""Statistics of many tensors, each by the fastest route for its device, read back together."""

from __future__ import annotations

import torch

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import Flat, flatten, is_readable_as_it_is
from probe_lsp.numerics.kernel_queue import DTYPE_CODES, KernelQueue, kernel_runs_on
from probe_lsp.numerics.moments import combine, device_moments, to_stats
from probe_lsp.numerics.on_cpu import cpu_moments
from probe_lsp.trace.stats import UNMEASURED, Stats

# Dtypes that pack several numbers in a byte, or are no numbers at all.
_OPAQUE_DTYPES = frozenset(
    dtype for name, dtype in vars(torch).items() if name.startswith(("bits", "float4")) and type(dtype) is torch.dtype
)
_DEFAULT_WAITING_BYTES = 64 << 20


def measure(tensor: torch.Tensor) -> Stats:
    """Statistics of one tensor, now."""
    batch = StatsBatch()
    with internals.unobserved():
        batch.add(tensor)
    return batch.read()[0]


class StatsBatch:
    """CPU tensors are measured as they are added. Others never make the caller wait before `read`.

    CUDA tensors wait for a shared launch, so `launch` must be called before one of them is written to.
    """

    def __init__(self, most_waiting_bytes: int = _DEFAULT_WAITING_BYTES) -> None:
        self._most_waiting_bytes = most_waiting_bytes
        self._waiting_bytes = 0
        self._rows: list[Stats] = []
        self._queues: dict[tuple[int, int], KernelQueue] = {}
        # Rows that are still on a device: where each will come from, and what `to_stats` needs for it.
        self._queued: list[tuple[int, KernelQueue, int, tuple[int, int, int]]] = []
        self._computed: list[tuple[int, list[torch.Tensor], tuple[int, int, int]]] = []

    def add(self, tensor: torch.Tensor) -> int:
        """Return the tensor's row. Call it `unobserved`."""
        row = len(self._rows)
        if is_readable_as_it_is(tensor):
            if tensor.is_cpu:
                self._rows.append(to_stats(cpu_moments(tensor), tensor.numel()))
                return row
            flat: Flat | None = Flat(tensor)
        else:
            flat = None if tensor.dtype in _OPAQUE_DTYPES else flatten(tensor)
        if flat is None:
            self._rows.append(UNMEASURED)
            return row
        values = flat.values
        counts = (values.numel(), flat.repeat, flat.implicit_zeros)
        if values.is_cpu:
            self._rows.append(to_stats(cpu_moments(values), *counts))
            return row
        self._rows.append(UNMEASURED)
        if values.dtype.itemsize == 1 and values.is_cuda:
            values = values.to(torch.bfloat16)
        queue = self._queue_for(values) if values.is_cuda and values.dtype in DTYPE_CODES else None
        if queue is None:
            self._computed.append((row, device_moments(values.view(-1)), counts))
            return row
        self._queued.append((row, queue, queue.add(values), counts))
        self._waiting_bytes += values.nbytes
        if self._waiting_bytes > self._most_waiting_bytes:
            self.launch()
        return row

    def launch(self) -> None:
        """Call it `unobserved`."""
        self._waiting_bytes = 0
        for queue in self._queues.values():
            queue.launch()

    def send(self) -> None:
        """Start the read-back without waiting for it."""
        with internals.unobserved():
            for queue in self._queues.values():
                queue.send()

    def read(self) -> list[Stats]:
        if self._queued or self._computed:
            self.send()
            with internals.unobserved():
                results = {queue: queue.read().tolist() for queue in self._queues.values()}
                for row, queue, position, counts in self._queued:
                    self._rows[row] = to_stats(results[queue][position], *counts)
                for row, chunks, counts in self._computed:
                    self._rows[row] = to_stats(combine([chunk.tolist() for chunk in chunks]), *counts)
            self._queued, self._computed = [], []
        return self._rows

    def _queue_for(self, values: torch.Tensor) -> KernelQueue | None:
        index = values.get_device()
        key = (index, internals.raw_stream(index))
        queue = self._queues.get(key)
        if queue is None and kernel_runs_on(values.device):
            queue = self._queues[key] = KernelQueue(values.device)
        return queue
