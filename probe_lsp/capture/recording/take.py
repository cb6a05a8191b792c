"""The calls that are recorded in one step, with their tensors and the gradients that come for them."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook

from probe_lsp.capture.recording.leaves import Leaves
from probe_lsp.capture.recording.shelf import Shelf
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.contents import checksum
from probe_lsp.numerics.flat import dtype_name, shape_of
from probe_lsp.numerics.statistics import StatsBatch
from probe_lsp.recording_plan import Detail
from probe_lsp.trace.recorded import Argument, Recorded, RecordedCall, Row
from probe_lsp.trace.stats import UNMEASURED, Packed


class _Known(NamedTuple):
    reference: weakref.ref[Tensor]
    version: int
    row: int


class _Write(NamedTuple):
    """The last one to some memory: how many rows there were then, and the id of the tensor that it went through."""

    rows: int = 0
    through: int | None = None


class Take:
    def __init__(self, shelf: Shelf, step: int, unchosen: list[int], is_replaying: Callable[[], bool]) -> None:
        """It is given up if it turns out to be of one of the `unchosen` steps."""
        self._shelf, self._step, self._unchosen, self._is_replaying = shelf, step, unchosen, is_replaying
        self.calls: list[RecordedCall] = []
        self.rows: list[Row] = []
        self.awaits_gradients = False
        self._known: dict[int, _Known] = {}
        # By the address of the memory.
        self._writes: dict[int, _Write] = {}
        self._batch = StatsBatch()
        # All by row.
        self._without_nodes: set[int] = set()
        self._stats: dict[int, int] = {}
        self._checksums: dict[int, int | None] = {}
        self._files: dict[int, int] = {}
        self._gradient_details: dict[int, Detail] = {}
        self._handles: dict[int, RemovableHandle] = {}
        self._failure: Exception | None = None
        # Each device's backward pass has a thread of its own.
        self._lock = threading.Lock()

    def arguments(self, leaves: Leaves, detail: Detail, gradient_detail: Detail | None) -> tuple[Argument, ...]:
        """Everything is taken now, since the program may write to any of it next."""
        arguments = []
        for name, leaf in leaves:
            if not isinstance(leaf, Tensor):
                arguments.append(Argument(name, None, leaf))
                continue
            row = self._row_of(leaf)
            self._measure(leaf, row, detail)
            if gradient_detail:
                self.await_gradient(leaf, row, gradient_detail)
            arguments.append(Argument(name, row))
        self._batch.launch()
        return tuple(arguments)

    def note_write(self, tensors: list[Tensor]) -> None:
        """Versions miss writes through `.data`, and in inference mode."""
        self.forget(tensors)
        for each in tensors:
            if address := _address_of(each):
                self._writes[address] = _Write(len(self.rows), id(each))

    def note_unseen_write(self, tensors: list[Tensor]) -> None:
        """One that a deep step misses, so that no node stands for the new values."""
        self.note_write(tensors)
        self._without_nodes.update(map(self._row_of, tensors))

    def link(self, leaves: Leaves, arguments: tuple[Argument, ...], node_of: Callable[[Tensor], int | None]) -> None:
        for (_, leaf), each in zip(leaves, arguments, strict=True):
            if each.row is None or not isinstance(leaf, Tensor) or self.rows[each.row].node is not None:
                continue
            # A tensor that was changed through a view still has the node of its old values.
            is_current = not internals.version_of(leaf) or self._last_write(leaf).through in (None, id(leaf))
            if is_current and each.row not in self._without_nodes:
                self.rows[each.row] = replace(self.rows[each.row], node=node_of(leaf))

    def await_gradient(self, tensor: Tensor, row: int, detail: Detail) -> None:
        if not tensor.requires_grad or is_lazy(tensor):
            return
        self.awaits_gradients = True
        earlier = self._gradient_details.get(row)
        self._gradient_details[row] = max(detail, earlier or detail)
        if earlier:
            return
        # Neither hook changes the order of gradient sums, as one on a module would.
        if (maker := internals.node_of(tensor)) is not None:
            self._handles[row] = maker.register_prehook(partial(self._on_gradient, row, tensor.output_nr))
        elif internals.is_leaf(tensor):
            self._handles[row] = tensor.register_hook(unserializable_hook(partial(self._on_gradient, row, None)))

    def awaits_gradient_of(self, row: int) -> bool:
        return row in self._gradient_details

    def await_no_second_gradients(self) -> None:
        for row in self.rows:
            if row.gradient_of in self._handles:
                self._handles.pop(row.gradient_of).remove()

    def forget(self, tensors: list[Tensor]) -> None:
        for each in tensors:
            self._known.pop(id(each), None)

    def forget_tensors(self) -> None:
        self._known.clear()

    def close(self, step: int) -> None:
        for handle in self._handles.values():
            handle.remove()
        if self._failure:
            raise self._failure
        if not self.calls or step in self._unchosen:
            self._shelf.take_back(self)
            return
        measured, numbers = self._batch.read(), range(len(self.rows))
        stats = [measured[self._stats[row]] if row in self._stats else UNMEASURED for row in numbers]
        recorded = Recorded(
            step,
            -1,
            Packed.of(list(chain.from_iterable(stats)) if self._stats else []),
            list(map(self._checksums.get, numbers)) if self._checksums else [],
            list(map(self._files.get, numbers)) if self._files else [],
        )
        self._shelf.put(self.calls, self.rows, recorded)

    def _row_of(self, tensor: Tensor) -> int:
        known, version = self._known.get(id(tensor)), internals.version_of(tensor)
        is_the_same = known is not None and known.reference() is tensor and known.version == version
        if known and is_the_same and known.row >= self._last_write(tensor).rows:
            return known.row
        self._known[id(tensor)] = _Known(weakref.ref(tensor), version, len(self.rows))
        self.rows.append(Row(dtype_name(tensor), shape_of(tensor)))
        return len(self.rows) - 1

    def _last_write(self, tensor: Tensor) -> _Write:
        return self._writes.get(_address_of(tensor) if self._writes else 0) or _Write()

    def _measure(self, tensor: Tensor, row: int, detail: Detail) -> None:
        if detail < Detail.STATISTICS or is_lazy(tensor) or tensor.is_meta:
            return
        if row not in self._stats:
            self._stats[row] = self._batch.add(tensor)
        if detail >= Detail.CHECKSUMS and row not in self._checksums:
            self._checksums[row] = checksum(tensor)
        if detail is Detail.TENSORS and row not in self._files:
            self._files[row] = self._shelf.put_tensor(self, tensor, row, self._checksums[row], self._step)

    @internals.never_compiled
    def _on_gradient(self, row: int, output: int | None, given: Any) -> None:
        try:
            gradient = given if output is None else given[output]
            if gradient is None or self._is_replaying() or internals.is_diverted():
                return
            with self._lock, internals.functions_unobserved():
                self.awaits_gradients = False
                self.rows.append(Row(dtype_name(gradient), shape_of(gradient), gradient_of=row))
                self._measure(gradient, len(self.rows) - 1, self._gradient_details[row])
                self._batch.launch()
        except Exception as error:
            self._failure = error


def _address_of(tensor: Tensor) -> int:
    is_plain = not is_lazy(tensor) and internals.is_ordinary(tensor) and not internals.is_wrapper_subclass(tensor)
    return tensor.untyped_storage().data_ptr() if is_plain else 0
