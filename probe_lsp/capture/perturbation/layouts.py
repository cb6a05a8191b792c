"""The same call with its inputs laid out in other ways."""

import math
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from probe_lsp.capture.perturbation.operation import Operation

# A variant may read, and its conversions may move, this many times the bytes that the call itself touches.
MOST_WORK = 4
# torch's inner kernels rely on a layout that their callers have seen to, and would read out of bounds with another.
_INNER = re.compile(r"_(?!(log_|safe_)?softmax$)|mkldnn|cudnn|miopen|native_group_norm|.*(?<!convolution)_backward")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])


def _strided(tensor: Tensor) -> Tensor:
    """Every other element of a larger tensor."""
    return tensor.new_zeros((*tensor.shape, 2))[..., 0].copy_(tensor)


# For each layout: whether a tensor has to be converted to it, how, and how many times its size it then spans.
_LAYOUTS: dict[str, tuple[Callable[[Tensor], bool], Callable[[Tensor], Tensor], int]] = {
    "contiguous": (lambda each: not each.is_contiguous(), Tensor.contiguous, 1),
    "channels_last": (
        lambda each: each.dim() in _CHANNELS_LAST and not each.is_contiguous(memory_format=_CHANNELS_LAST[each.dim()]),
        _channels_last,
        1,
    ),
    "strided": (lambda each: each.numel() > 1, _strided, 2),
}


def layouts_of(operation: Operation, outputs: list[Tensor]) -> Iterator[tuple[str, Operation | None]]:
    """Each layout that the inputs do not have already, with None for one that would be too much work."""
    traits = operation.traits
    if not (traits.is_custom or torch.Tag.pointwise in operation.op.tags) and _INNER.match(traits.raw_name):
        return
    read, written = (sum(map(_distinct_bytes, each)) for each in (operation.tensors, outputs))
    for name, (is_needed, convert, span) in _LAYOUTS.items():
        changed = {id(each): each for each in operation.floats if is_needed(each)}
        if not changed:
            continue
        before, after = sum(map(_distinct_bytes, changed.values())), sum(span * t.nbytes for t in changed.values())
        work, traffic = read - before + after + written, before + after
        if max(work, traffic) > MOST_WORK * (read + written):
            yield name, None
        else:
            converted = {key: convert(each) for key, each in changed.items()}
            yield name, operation.changed(lambda each, converted=converted: converted.get(id(each), each))  # type: ignore[misc]


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast tensor has far fewer than its shape says."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()
