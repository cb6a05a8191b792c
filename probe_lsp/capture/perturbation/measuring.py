"""Errors that are cheap enough to take of every call."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from probe_lsp.numerics.error_metrics import relative_error

SAMPLE_SIZE = 8192
# Where the reference is zero, or one side is not finite.
WHOLLY_WRONG = 1.0


def sample(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Evenly spaced elements, in the order of `like`'s memory. The spacing is such that they meet every column."""
    if tensor.numel() <= 2 * SAMPLE_SIZE:
        return tensor
    like = tensor if like is None else like
    spacing = tensor.numel() // SAMPLE_SIZE
    while math.gcd(spacing, tensor.numel()) > 1:
        spacing += 1
    if not like.is_contiguous():
        tensor = tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True))
    return tensor.reshape(-1)[::spacing].contiguous()


def error_of(actual: Tensor, reference: Tensor) -> float:
    """The norm-wise error, over the elements that are finite in both: a mask's infinities are no loss of precision."""
    error = relative_error(actual, reference)
    if error == math.inf:
        dtype = torch.complex128 if reference.is_complex() else torch.float64
        actual, reference = actual.cpu().to(dtype), reference.cpu().to(dtype)
        finite = actual.isfinite() & reference.isfinite()
        error = relative_error(actual[finite], reference[finite])
    return WHOLLY_WRONG if error == math.inf else error


def sampled_error(actual: Tensor, reference: Tensor) -> float:
    return error_of(sample(actual), sample(reference, actual))


def whole_error(actual: Tensor, reference: Tensor) -> float:
    """For two kernels, which may differ in a few elements only, and must agree on what is finite."""
    if actual.dtype is reference.dtype and actual.device == reference.device and torch.equal(actual, reference):
        return 0.0
    error = relative_error(actual, reference)
    if error == math.inf and not bool((actual.isnan().cpu() != reference.isnan().cpu()).any()):
        return error_of(actual, reference)
    return WHOLLY_WRONG if error == math.inf else error
