"""Any tensor as one run of real numbers in memory, which is all that a statistics kernel reads."""

import math
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy

from probe_lsp.numerics import torch_internals as internals

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_COMMON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_DTYPE_NAMES = {each: str(each).removeprefix("torch.") for each in vars(torch).values() if type(each) is torch.dtype}


def dtype_name(tensor: torch.Tensor) -> str:
    return _DTYPE_NAMES.get(tensor.dtype, "unknown")


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or (type(tensor) is not torch.Tensor and is_lazy(tensor)) else tuple(tensor.shape)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def is_readable_as_it_is(tensor: torch.Tensor) -> bool:
    """Whether it is a contiguous run of a common float type, which spares it `flatten`'s many questions."""
    try:
        return (
            type(tensor) in PLAIN_TYPES
            and tensor.dtype in _COMMON_DTYPES
            and tensor.is_contiguous()
            and not tensor.is_nested
            and tensor.data_ptr() > 0
            and (not tensor.storage_offset() or holds_data(tensor))
            and not tensor.is_neg()
        )
    except RuntimeError:
        # It has no strides or no storage.
        return False


class Flat(NamedTuple):
    """`values`, each standing for `repeat` elements, and `implicit_zeros` more elements that are not stored."""

    values: torch.Tensor
    repeat: int = 1
    implicit_zeros: int = 0


def flatten(tensor: torch.Tensor) -> Flat | None:
    """None for a tensor without readable data. A complex number counts as two. Call it `unobserved`."""
    if type(tensor) not in PLAIN_TYPES:
        if is_lazy(tensor):
            return None
        if internals.is_wrapper_subclass(tensor):
            inner = internals.inner_tensor(tensor)
            return None if inner is None else flatten(inner)
    if tensor.is_meta:
        return None
    if tensor.is_nested:
        return flatten(torch.cat([part.reshape(-1) for part in tensor.unbind()]))
    if tensor.layout is not torch.strided:
        return _flatten_sparse(tensor)
    if not holds_data(tensor):
        return None
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    tensor = tensor.resolve_neg()
    if tensor.is_contiguous():
        return Flat(tensor.view(-1))
    return _flatten_strided(tensor)


def holds_data(tensor: torch.Tensor) -> bool:
    """False for the wrappers of torch.func, and for parameters whose memory a sharding library has freed."""
    if not internals.has_storage(tensor) or internals.is_transform_wrapper(tensor):
        return False
    return not tensor.numel() or (tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() != 0)


def _flatten_strided(tensor: torch.Tensor) -> Flat:
    # Order does not matter, so a permuted tensor needs no copy, and an expanded one only its distinct elements.
    dimensions = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    sizes = [size for stride, size in dimensions if stride]
    distinct = tensor.as_strided(sizes, [stride for stride, _ in dimensions if stride])
    return Flat(distinct.contiguous().view(-1), repeat=tensor.numel() // math.prod(sizes))


def _flatten_sparse(tensor: torch.Tensor) -> Flat | None:
    if tensor.is_mkldnn:
        return flatten(tensor.to_dense())
    stored = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    flat = flatten(stored)
    return flat and flat._replace(implicit_zeros=(tensor.numel() - stored.numel()) * (1 + tensor.is_complex()))
