"""Tensors waiting for the Triton kernel on one device and stream, and its results on their way to the host."""

from __future__ import annotations

import functools
import math
import warnings
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.moments import NO_ELEMENTS
from probe_lsp.trace.stats import COLUMNS

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ROWS_IN_A_PAGE = 1024
_ROW_BYTES = COLUMNS * 8
# Enough programs to fill a large card, and few enough that their atomics do not queue.
_PROGRAMS_FOR_A_LARGE_TENSOR = 1024
_LEAST_BLOCKS_FOR_A_PROGRAM = 8


@functools.cache
def kernel_runs_on(device: torch.device) -> bool:
    """Triton may be missing, or lack the C compiler that it needs; plain torch then does the work."""
    try:
        # Triton's notices about its own defaults are not the program's business.
        with warnings.catch_warnings(action="ignore"), internals.unobserved():
            queue = KernelQueue(device)
            queue.add(torch.ones(2, dtype=torch.float32, device=device))
            return bool(queue.read()[0, 2] == 2)
    except Exception:
        return False


@functools.cache
def _blank_page(device: torch.device) -> torch.Tensor:
    return torch.tensor([NO_ELEMENTS] * _ROWS_IN_A_PAGE, dtype=torch.float64, device=device)


class KernelQueue:
    """Call it `unobserved`. On the CPU it needs Triton's interpreter, which is how it is tested without a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._stream = torch.cuda.current_stream(device) if self._on_gpu else None
        self._waiting: list[torch.Tensor] = []
        self._rows = 0
        self._pages: list[torch.Tensor] = []
        self._on_host: torch.Tensor | None = None
        self._arrived = torch.cuda.Event() if self._on_gpu else None

    def add(self, tensor: torch.Tensor) -> int:
        """Queue a contiguous tensor of a dtype in DTYPE_CODES, and return its row."""
        self._waiting.append(tensor)
        return self._rows + len(self._waiting) - 1

    def extend(self, tensors: list[torch.Tensor]) -> None:
        self._waiting += tensors

    def launch(self) -> None:
        if not self._waiting:
            return
        from probe_lsp.numerics.triton_kernel import BLOCK, scan_tensors

        tensors, self._waiting, self._on_host = self._waiting, [], None
        with self._on_own_stream():
            while len(self._pages) * _ROWS_IN_A_PAGE < self._rows + len(tensors):
                self._pages.append(_blank_page(self._device).clone())
            pages = [page.data_ptr() for page in self._pages]
            table: list[int] = []
            programs = 0
            for row, tensor in enumerate(tensors, self._rows):
                address = tensor.data_ptr()
                # Sharding libraries free a tensor's memory while it is still referenced.
                count = tensor.numel() if address and tensor.untyped_storage().nbytes() else 0
                share = BLOCK * max(_LEAST_BLOCKS_FOR_A_PROGRAM, count // (BLOCK * _PROGRAMS_FOR_A_LARGE_TENSOR))
                output = pages[row // _ROWS_IN_A_PAGE] + row % _ROWS_IN_A_PAGE * _ROW_BYTES
                table += (address, count, DTYPE_CODES[tensor.dtype], output, programs, share)
                programs += math.ceil(count / share)
            self._rows += len(tensors)
            if programs:
                staged = torch.from_numpy(np.array(table, dtype=np.int64))
                on_device = staged.pin_memory().to(self._device, non_blocking=True) if self._on_gpu else staged
                scan_tensors[(programs,)](on_device, len(tensors), BLOCK=BLOCK, num_warps=8)

    def send(self) -> None:
        """Start copying the results to the host, without waiting."""
        self.launch()
        if self._on_host is None:
            with self._on_own_stream():
                results = self._pages[0] if len(self._pages) == 1 else torch.cat(self._pages)
                self._on_host = results[: self._rows].to("cpu", non_blocking=True)
                if self._arrived:
                    self._arrived.record()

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
            torch.cuda.current_device() == index and internals.raw_stream(index) == self._stream.cuda_stream
        ):
            return nullcontext()
        return torch.cuda.stream(self._stream)
