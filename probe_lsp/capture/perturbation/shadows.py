"""A float64 twin for each storage that holds rounded values. Views and writes in place then need no care."""

import weakref

import torch
from torch import Tensor

from probe_lsp.analysis.precision_trail import Link
from probe_lsp.capture.perturbation.operation import Operation, is_plain
from probe_lsp.numerics.flat import is_inexact

_WIDE_BYTES = 8


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def exactly_widened(operation: Operation) -> Operation:
    """The call in float64, on the very values that the program gave it."""
    return operation.widened(lambda tensor: tensor.to(widest(tensor.dtype)), widest)


class Shadow:
    __slots__ = ("__weakref__", "dtype", "flat", "link", "written")

    def __init__(self, flat: Tensor, dtype: torch.dtype) -> None:
        self.flat, self.dtype = flat, dtype
        self.link: Link | None = None
        # The part of the storage that the link speaks of.
        self.written: tuple[object, ...] = ()

    def view(self, tensor: Tensor) -> Tensor:
        flat = self.flat
        if tensor.is_complex():
            flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Shadows:
    """A tensor without a shadow counts as exact. A shadow lives as long as its storage."""

    def __init__(self, memory_limit: int) -> None:
        self._limit = memory_limit
        self._held = [0]
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Shadow] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Shadow | None:
        shadow = self._by_storage.get(tensor.untyped_storage()) if is_plain(tensor) else None
        is_valid = shadow and shadow.dtype is tensor.dtype.to_real() and len(shadow.flat) == _length(tensor)
        return shadow if is_valid else None

    def wide(self, tensor: Tensor) -> Tensor:
        shadow = self.get(tensor)
        return shadow.view(tensor) if shadow else tensor.to(widest(tensor.dtype))

    def has_room_for(self, operation: Operation, outputs: list[Tensor]) -> bool:
        inputs = sum(each.numel() for each in operation.floats if operation.writes_to(each) or not self.get(each))
        new = sum(each.numel() + (0 if self.get(each) else _length(each)) for each in outputs if is_inexact(each))
        return self._held[0] + _WIDE_BYTES * (inputs + new) <= self._limit

    def widened(self, operation: Operation) -> Operation:
        """The call on the shadows of its arguments. It writes only to copies."""

        def wide(tensor: Tensor) -> Tensor:
            values = self.wide(tensor)
            return values.clone() if operation.writes_to(tensor) else values

        return operation.widened(wide, widest)

    def keep(self, tensor: Tensor, values: Tensor) -> Shadow:
        """`values`, which nothing else may write to, are what the tensor should hold."""
        shadow, length = self.get(tensor), _length(tensor)
        if shadow is None:
            is_alike = values.dtype is torch.float64 and values.stride() == tensor.stride()
            if is_alike and length == tensor.numel() == _length(values) and not values.storage_offset():
                return self._add(tensor, values.as_strided((length,), (1,)))
            whole = torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device).set_(tensor.untyped_storage())
            shadow = self._add(tensor, whole.to(torch.float64, copy=True))
        shadow.view(tensor).copy_(values)
        return shadow

    def forget(self, tensor: Tensor) -> None:
        """From now on the tensor's own values count."""
        shadow = self.get(tensor)
        if shadow and tensor.nbytes < tensor.untyped_storage().nbytes() and 0 not in tensor.stride():
            shadow.view(tensor).copy_(tensor)
        elif is_plain(tensor):
            self._by_storage.pop(tensor.untyped_storage(), None)

    def clear(self) -> None:
        self._by_storage.clear()

    def _add(self, tensor: Tensor, flat: Tensor) -> Shadow:
        shadow = self._by_storage[tensor.untyped_storage()] = Shadow(flat, tensor.dtype.to_real())
        self._held[0] += flat.nbytes
        weakref.finalize(shadow, _release, self._held, flat.nbytes)
        return shadow


def _release(held: list[int], size: int) -> None:
    held[0] -= size


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.dtype.to_real().itemsize
