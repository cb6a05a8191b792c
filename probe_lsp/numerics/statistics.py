"""Statistics of many tensors, each by the fastest route for its device, read back together."""

import torch

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import flatten, holds_data, is_readable_as_it_is
from probe_lsp.numerics.kernel_queue import DTYPE_CODES, KernelQueue, kernel_runs_on
from probe_lsp.numerics.moments import combine, device_moments, to_stats
from probe_lsp.numerics.on_cpu import Kernel, cpu_moments, scan_float32
from probe_lsp.trace.stats import UNMEASURED, Stats

# Dtypes that pack several numbers in a byte, or are no numbers at all.
_OPAQUE_DTYPES = frozenset(
    dtype for name, dtype in vars(torch).items() if name.startswith(("bits", "float4")) and type(dtype) is torch.dtype
)
_Counts = tuple[int, int, int]
# A larger CPU tensor is measured at once, while it is in the cache. Smaller ones wait, so that the code is.
_LARGEST_WAITING_ON_CPU = 1 << 17


def measure(tensor: torch.Tensor) -> Stats:
    """Statistics of one tensor, now."""
    batch = StatsBatch()
    with internals.functions_unobserved():
        batch.add(tensor)
    return batch.read()[0]


class StatsBatch:
    """Tensors wait to be measured together, so `launch` must be called before one of them is written to.

    Nothing waits for a device before `read`.
    """

    def __init__(self, most_waiting_bytes: int = 64 << 20, cpu_kernel: Kernel | None = None) -> None:
        self._cpu_kernel = cpu_kernel
        self._most_waiting_bytes = most_waiting_bytes
        self._waiting_bytes = 0
        self._rows: list[Stats] = []
        self._waiting_on_cpu: list[tuple[int, torch.Tensor, _Counts]] = []
        self._queues: dict[tuple[int, int], KernelQueue] = {}
        # Rows that are still on a device: where each will come from, and what `to_stats` needs for it.
        self._queued: list[tuple[int, KernelQueue, int, _Counts]] = []
        self._computed: list[tuple[int, list[torch.Tensor], _Counts]] = []

    def add(self, tensor: torch.Tensor) -> int:
        """Return the tensor's row."""
        row = len(self._rows)
        self._rows.append(UNMEASURED)
        if is_readable_as_it_is(tensor):
            kernel = self._cpu_kernel
            if kernel and tensor.is_cpu and tensor.dtype is torch.float32 and (moments := scan_float32(tensor, kernel)):
                self._rows[row] = to_stats(moments, tensor.numel())
            else:
                self._enqueue(row, tensor, (tensor.numel(), 1, 0))
        elif tensor.dtype not in _OPAQUE_DTYPES:
            with internals.unobserved():
                if flat := flatten(tensor):
                    values = flat.values
                    if values.is_cuda and values.dtype.itemsize == 1:
                        values = values.to(torch.bfloat16)
                    self._enqueue(row, values, (values.numel(), flat.repeat, flat.implicit_zeros))
        return row

    def launch(self) -> None:
        if not self._waiting_on_cpu and not self._queues:
            return
        waiting, self._waiting_on_cpu, self._waiting_bytes = self._waiting_on_cpu, [], 0
        with internals.unobserved():
            for row, values, counts in waiting:
                # It may have been resized or freed meanwhile.
                if values.numel() == counts[0] and holds_data(values) and values.is_contiguous():
                    self._rows[row] = to_stats(cpu_moments(values, self._cpu_kernel), *counts)
            for queue in self._queues.values():
                queue.launch()

    def send(self) -> None:
        """Measure what is waiting, and start the read-back without waiting for it."""
        self.launch()
        if self._queues:
            with internals.unobserved():
                for queue in self._queues.values():
                    queue.send()

    def read(self) -> list[Stats]:
        if self._waiting_on_cpu or self._queued:
            self.send()
        if self._queued or self._computed:
            with internals.unobserved():
                results = {queue: queue.read().tolist() for queue in self._queues.values()}
                for row, queue, position, counts in self._queued:
                    self._rows[row] = to_stats(results[queue][position], *counts)
                for row, chunks, counts in self._computed:
                    self._rows[row] = to_stats(combine([chunk.tolist() for chunk in chunks]), *counts)
            self._queued, self._computed = [], []
        return self._rows

    def _enqueue(self, row: int, values: torch.Tensor, counts: _Counts) -> None:
        if values.is_cpu:
            self._waiting_on_cpu.append((row, values, counts))
        elif values.is_cuda and values.dtype in DTYPE_CODES and (queue := self._queue_for(values)):
            self._queued.append((row, queue, queue.add(values), counts))
        else:
            with internals.unobserved():
                self._computed.append((row, device_moments(values.flatten()), counts))
            return
        self._waiting_bytes += values.nbytes
        if self._waiting_bytes > self._most_waiting_bytes or (counts[0] > _LARGEST_WAITING_ON_CPU and values.is_cpu):
            self.launch()

    def _queue_for(self, values: torch.Tensor) -> KernelQueue | None:
        index = values.get_device()
        key = (index, internals.raw_stream(index))
        queue = self._queues.get(key)
        if queue is None and kernel_runs_on(values.device):
            queue = self._queues[key] = KernelQueue(values.device)
        return queue
