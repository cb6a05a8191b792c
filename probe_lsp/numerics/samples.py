"""A few elements of each weight, spread evenly: enough to see what a step did to it, without a copy of the model."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES, holds_data

ELEMENTS_OF_A_TENSOR = 256
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
Array = NDArray[np.float64]


def can_be_sampled(tensor: Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and tensor.numel() > 0
        and holds_data(tensor)
    )


class Sample:
    """Stays on its devices until it is read."""

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts = parts

    def read(self) -> Array:
        with internals.unobserved():
            return np.concatenate([part.cpu().double().numpy() for part in self._parts])


class Sampler:
    """Takes the same elements each time from tensors of these shapes, such as some weights and their gradients."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._sizes = [each.numel() for each in tensors]
        self._strides = [_stride_for(size) for size in self._sizes]
        self._counts = [-(-size // stride) for size, stride in zip(self._sizes, self._strides, strict=True)]
        self._starts = np.cumsum([0, *self._counts[:-1]])
        self.counts: Array = np.array(self._counts, np.float64)
        self._scales: Array = np.array(self._sizes) / self.counts

    def take(self, tensors: Sequence[Tensor | None]) -> Sample:
        """A tensor that is missing or unreadable gives NaN."""
        with internals.unobserved():
            picks = [self._pick(position, each) for position, each in enumerate(tensors)]
            return Sample([torch.cat(list(group)) for _, group in groupby(picks, lambda pick: pick.device)])

    def sums(self, values: NDArray[np.generic]) -> Array:
        """Over each tensor's elements."""
        return np.add.reduceat(values, self._starts, dtype=np.float64)

    def norms(self, values: Array) -> Array:
        """Estimates for the whole tensors."""
        return np.sqrt(self.sums(values * values) * self._scales)

    def _pick(self, position: int, tensor: Tensor | None) -> Tensor:
        if tensor is None or not can_be_sampled(tensor) or tensor.numel() != self._sizes[position]:
            return torch.full((self._counts[position],), math.nan, dtype=torch.float32, device="cpu")
        if not tensor.is_contiguous() and not tensor.is_contiguous(memory_format=torch.channels_last):
            tensor = tensor.contiguous()
        return tensor.as_strided((self._counts[position],), (self._strides[position],))


def _stride_for(size: int) -> int:
    """It shares no factor with any dimension, so that it does not keep to one column."""
    stride = -(-size // ELEMENTS_OF_A_TENSOR)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
