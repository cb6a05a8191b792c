"""Errors that are cheap enough to take of every call."""

import math

import torch
from torch import Tensor

from probe_lsp.capture.perturbation.operation import Operation
from probe_lsp.numerics.error_metrics import relative_error, widened

SAMPLE_SIZE = 8192
FEWEST_ELEMENTS_TO_CUT = 1 << 16
ROW_SPACING = 13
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


def some_rows(operation: Operation, outputs: list[Tensor]) -> tuple[Operation, list[Tensor]]:
    """A large call that treats each row by itself, cut down to every few rows: its error is only sampled anyway."""
    output, name = outputs[0], operation.traits.raw_name
    if len(outputs) > 1 or output.numel() < FEWEST_ELEMENTS_TO_CUT or output.dim() < 2 or operation.traits.is_custom:
        return operation, outputs
    rows = output.shape[-2]
    is_softmax = name in ("_softmax", "_log_softmax") and operation.args[1] in (-1, output.dim() - 1)
    if name in ("mm", "bmm", "addmm") and operation.args[-1] is not operation.args[-2]:
        cut = list(operation.args[:-1])
    elif is_softmax or torch.Tag.pointwise in operation.op.tags:
        cut = operation.tensors
    else:
        return operation, outputs
    if rows < 4 * ROW_SPACING or operation.kwargs.get("out") is not None:
        return operation, outputs

    def narrowed(tensor: Tensor) -> Tensor:
        has_rows = tensor.dim() >= 2 and tensor.shape[-2] == rows and any(tensor is each for each in cut)
        return tensor[..., ::ROW_SPACING, :].contiguous() if has_rows else tensor

    return operation.changed(narrowed), [output[..., ::ROW_SPACING, :]]


def error_of(actual: Tensor, reference: Tensor) -> float:
    """The norm-wise error, over the elements that are finite in both: a mask's infinities are no loss of precision."""
    error = relative_error(actual, reference)
    if error == math.inf:
        actual, reference = widened(actual), widened(reference)
        finite = actual.isfinite() & reference.isfinite()
        error = relative_error(actual[finite], reference[finite])
    return WHOLLY_WRONG if error == math.inf else error


def sampled_error(actual: Tensor, reference: Tensor) -> float:
    return error_of(sample(actual), sample(reference, actual))


def typical_error(actual: Tensor, reference: Tensor) -> float:
    """The median of the elements' relative errors; NaN if there are only zeros."""
    exact = sample(reference, actual)
    return float(((sample(actual).to(exact.dtype) - exact) / exact).abs().nanmedian())


def whole_error(actual: Tensor, reference: Tensor) -> float:
    """For two kernels, which may differ in a few elements only, and must agree on what is finite."""
    if actual.dtype is reference.dtype and actual.device == reference.device and torch.equal(actual, reference):
        return 0.0
    error = relative_error(actual, reference)
    if error == math.inf and not bool((actual.isnan().cpu() != reference.isnan().cpu()).any()):
        return error_of(actual, reference)
    return WHOLLY_WRONG if error == math.inf else error
