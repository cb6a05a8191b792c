"""Tensors waiting for the Triton kernel on one device and stream, and its results on their way to the host."""

import functools
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.moments import NO_ELEMENTS
lazy from probe_lsp.numerics.triton_kernel import scan_tensors

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ROWS_IN_A_PAGE = 1024
_TABLE_COLUMNS = 5
_BLOCK = 4096
_LEAST_SHARE = 8 * _BLOCK
# For one tensor: enough to fill a large card, and few enough that their atomics do not queue.
_MOST_PROGRAMS = 1024


def kernel_runs_on(device: torch.device) -> bool:
    return kernel_fault(device) is None


@functools.cache
def kernel_fault(device: torch.device) -> str | None:
    """Triton may be missing, or lack the C compiler that it needs; plain torch then does the work."""
    try:
        # Triton's notices about its own defaults are not the program's business.
        with warnings.catch_warnings(action="ignore"), internals.unobserved():
            queue = KernelQueue(device)
            queue.add(torch.ones(2, dtype=torch.float32, device=device))
            return None if queue.read()[0, 2] == 2 else "the kernel gave a wrong sum"
    except Exception as error:
        return repr(error)


@functools.cache
def _blank_page(device: torch.device) -> torch.Tensor:
    return torch.tensor([NO_ELEMENTS] * _ROWS_IN_A_PAGE, dtype=torch.float64, device=device)


class _Page:
    """Room for the table rows and the results of a fixed number of tensors. No row is ever used twice."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.results = _blank_page(device).clone()
        self.staged = torch.empty(_ROWS_IN_A_PAGE * _TABLE_COLUMNS, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self.staged_array = self.staged.numpy()
        self.table = torch.empty_like(self.staged, device=device)
        self.rows = 0


class KernelQueue:
    """Launch and read it `unobserved`. On the CPU it needs Triton's interpreter, which tests it without a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        on_gpu = device.type == "cuda"
        self._stream = torch.cuda.current_stream(device) if on_gpu else None
        self._raw_stream = self._stream.cuda_stream if self._stream else 0
        self._arrived = torch.cuda.Event() if on_gpu else None
        self._waiting: list[torch.Tensor] = []
        self._rows = 0
        self._pages: list[_Page] = []
        self._on_host: torch.Tensor | None = None

    def add(self, tensor: torch.Tensor) -> int:
        """Queue a contiguous tensor of a dtype in DTYPE_CODES, and return its row."""
        self._waiting.append(tensor)
        self._rows += 1
        return self._rows - 1

    def launch(self, fresh: list[torch.Tensor] | None = None) -> None:
        """Scan what is waiting or, in an empty queue, `fresh` tensors that were checked a moment ago."""
        # Sharding libraries free a tensor's memory while it is still referenced.
        tensors: Sequence[torch.Tensor | None]
        tensors = fresh or [each if each.untyped_storage().nbytes() else None for each in self._waiting]
        if not tensors:
            return
        self._waiting, self._on_host = [], None
        with self._on_own_stream():
            while tensors:
                if not self._pages or self._pages[-1].rows == _ROWS_IN_A_PAGE:
                    self._pages.append(_Page(self._device))
                room = _ROWS_IN_A_PAGE - self._pages[-1].rows
                self._scan(self._pages[-1], tensors[:room])
                tensors = tensors[room:]

    def _scan(self, page: _Page, tensors: Sequence[torch.Tensor | None]) -> None:
        table: list[int] = []
        programs = 0
        for tensor in tensors:
            count = 0 if tensor is None else tensor.numel()
            share = (
                _LEAST_SHARE if count < _LEAST_SHARE * _MOST_PROGRAMS else count // (_BLOCK * _MOST_PROGRAMS) * _BLOCK
            )
            address, code = (0, 0) if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype])
            table += (address, count, code, programs, share)
            programs -= -count // share
        first_row, page.rows = page.rows, page.rows + len(tensors)
        if programs:
            part = slice(first_row * _TABLE_COLUMNS, page.rows * _TABLE_COLUMNS)
            page.staged_array[part] = table
            page.table[part].copy_(page.staged[part], non_blocking=True)
            scan_tensors[(programs,)](page.table, page.results, first_row, page.rows, BLOCK=_BLOCK, num_warps=8)

    def send(self) -> None:
        """Start copying the results to the host, without waiting."""
        self.launch()
        if self._on_host is None:
            with self._on_own_stream():
                parts = [page.results[: page.rows] for page in self._pages]
                self._on_host = (parts[0] if len(parts) == 1 else torch.cat(parts)).to("cpu", non_blocking=True)
                if self._arrived:
                    self._arrived.record(self._stream)

    def has_arrived(self) -> bool:
        return self._on_host is not None and (self._arrived is None or self._arrived.query())

    def read(self) -> np.ndarray[Any, np.dtype[np.float64]]:
        """The moments of each row. This waits for the device."""
        self.send()
        if self._arrived:
            self._arrived.synchronize()
        assert self._on_host is not None
        moments = self._on_host.numpy().copy()
        moments[:, 3] = np.sqrt(moments[:, 3])
        return moments

    def _on_own_stream(self) -> Any:
        index = self._device.index
        if self._stream is None or (
            torch.cuda.current_device() == index and internals.raw_stream(index) == self._raw_stream
        ):
            return nullcontext()
        return torch.cuda.stream(self._stream)
