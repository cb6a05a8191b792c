"""A tensor's elements in order, as a checksum or as a copy that can be stored."""

import zlib

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.dlpack import from_dlpack

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES, dtype_name, holds_data

# A sparse or expanded tensor may stand for more than any memory holds.
MOST_UNPACKED_BYTES = 1 << 30
_STORABLE = frozenset(
    """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn
    float8_e5m2""".split()  # noqa: SIM905
)


def checksum(tensor: Tensor) -> int | None:
    """The CRC-32 of its bytes. None if it has no values that can be read."""
    with internals.unobserved():
        values = _on_cpu(tensor, copy=False)
        if values is None:
            return None
        if not values.numel():
            return 0
        # `numpy()` fixes the size of the memory for good, and sharding libraries free theirs by resizing it.
        memory = from_dlpack(values.as_strided([values.numel()], [1]).view(torch.uint8))
        return zlib.crc32(memory.numpy().data)


def copy_of(tensor: Tensor) -> Tensor | None:
    """Dense and on the CPU, with complex numbers as pairs. None if safetensors cannot hold it."""
    with internals.unobserved():
        values = _on_cpu(tensor, copy=True)
        return values if values is not None and dtype_name(values) in _STORABLE else None


def _on_cpu(tensor: Tensor, copy: bool) -> Tensor | None:
    if type(tensor) not in PLAIN_TYPES:
        if is_lazy(tensor):
            return None
        if internals.is_wrapper_subclass(tensor):
            inner = internals.inner_tensor(tensor)
            return None if inner is None else _on_cpu(inner, copy)
    if tensor.is_meta or _would_swell(tensor):
        return None
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if not holds_data(tensor):
        return None
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    values = values.resolve_conj().resolve_neg().to("cpu", copy=copy, memory_format=torch.contiguous_format)
    return (torch.view_as_real(values) if values.is_complex() else values).contiguous()


def _would_swell(tensor: Tensor) -> bool:
    if tensor.is_nested or tensor.numel() * tensor.element_size() <= MOST_UNPACKED_BYTES:
        return False
    return tensor.layout is not torch.strided or 0 in tensor.stride()
