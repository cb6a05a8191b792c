"""The outermost calls of recent steps, with just enough of their inputs to run them again.

A call refers to the calls that made its inputs, and not to those tensors, so it keeps no activation alive. Calls with
a gradient live as long as their outputs do, or until their backward pass is checked. The others sit in a ring that is
bounded in bytes.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from probe_lsp.capture import ambient
from probe_lsp.capture.backlog import MOST_CALLS_KEPT, Backlog, memory_of
from probe_lsp.capture.nests import ATOMS, is_cache, is_plain_data, tensors_in
from probe_lsp.capture.sites import Place, Stop
from probe_lsp.capture.weight_writes import WeightWrites
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES
lazy from probe_lsp.capture.habits import Slot, Snapshot
lazy from probe_lsp.capture.models import Root

LEAST_ALLOWANCE = 4 << 20
BYTES_OF_A_CALL = 1024
BYTES_OF_A_RANDOM_STATE = 5056
STEPS_KEPT = 2
LEAST_STREAK = 64
# As a use's version: a deferred call has since written to the tensor.
_OVERWRITTEN = -1
_NOTHING: list[Tensor] = []


class SideOutput(NamedTuple):
    """How to know a tensor again that left a module call by a hook or an attribute, as an auxiliary loss does."""

    node: str
    shape: torch.Size
    nodes_before: int


class Value(weakref.ref[Tensor]):
    """A tensor, dead or alive, and the call that made it."""

    __slots__ = ("call", "index", "key")
    call: Call | None
    index: int | SideOutput
    key: int
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class Use:
    """A value as one call saw it: after `write`, the latest recorded call that wrote to its memory."""

    __slots__ = ("requires_grad", "value", "version", "write")

    def __init__(self, value: Value, version: int, requires_grad: bool, write: Call | None) -> None:
        self.value, self.version, self.requires_grad, self.write = value, version, requires_grad, write


class Opaque:
    """An argument that is passed again as it is, but for the tensors in it that have a gradient."""

    __slots__ = ("cache_length", "item", "uses")

    def __init__(self, item: Any, uses: dict[int, Use], cache_length: int | None) -> None:
        self.item, self.uses, self.cache_length = item, uses, cache_length


class Call:
    """Once released it only says what and where it was."""

    root: Root | None = None
    stop: Stop | None = None
    snapshot: Snapshot | None = None
    random: ambient.RandomStates | None = None
    # Tensors that the call wrote to, with their earlier content where nothing on the tape could make that again.
    undo: list[tuple[Tensor, Tensor]] | None = None
    # Both are set by linking.
    uses: list[Use]
    held: list[Tensor]
    is_linked = False
    is_deep = False
    is_outermost_function = False
    has_opaque_arguments = False
    ran_backward = False
    was_checked = False
    borrowed: list[tuple[Slot, Use]] | None = None
    # The sequence numbers of the autograd nodes that a module call made.
    first_node = end_node = 0
    differentiable = False
    floating = False
    live = True
    # A pinned call waits for a check, and is released only after that.
    pinned = False
    is_due_for_release = False
    size = BYTES_OF_A_CALL

    def __init__(
        self,
        function: Callable[..., Any] | None,
        name: str,
        place: Place,
        args: Any,
        kwargs: Any,
        order: int,
        step: int,
    ) -> None:
        self.function, self.name, self.place, self.args, self.kwargs = function, name, place, args, kwargs
        self.order = order
        self.step = self.oldest_step = step
        self.modes = ambient.current_modes()

    def release(self) -> None:
        self.is_due_for_release = True
        if not self.pinned:
            self.live = False
            self.uses, self.held, self.args = [], [], ()
            self.kwargs = {}
            self.function = self.stop = self.snapshot = self.random = self.undo = self.borrowed = None

    def unpin(self) -> None:
        self.pinned = False
        # Such an argument may be a large cache, which the program expects to be freed.
        if self.is_due_for_release or (self.has_opaque_arguments and not self.differentiable):
            self.release()


class Tape:
    def __init__(self) -> None:
        self.allowance = LEAST_ALLOWANCE
        self.writes: weakref.WeakKeyDictionary[torch.UntypedStorage, Call] = weakref.WeakKeyDictionary()
        self.has_new_writes = False
        self.weights = WeightWrites()
        self._module_calls: deque[weakref.ref[Call]] = deque(maxlen=64)
        # Set by the session for the steps in which calls may be deferred.
        self.defers = False
        # The calls without a gradient that were linked in a row. From `LEAST_STREAK` on, such calls are deferred.
        self.streak = 0
        self.backlog = Backlog()
        self._has_linked_gradient = False
        self._values: dict[int, Value] = {}
        self._ring: deque[Call] = deque()
        self._ring_bytes = 0
        self._undo_bytes = 0
        self.order = 0
        self._step = 0
        values = self._values
        self._on_death: Callable[[Any], object] = lambda value: values.pop(value.key, None)

    def open(self, function: Callable[..., Any] | None, name: str, place: Place, args: Any, kwargs: Any) -> Call:
        """A new call, to be either linked and then finished, or deferred."""
        self.order += 1
        return Call(function, name, place, args, kwargs, self.order, self._step)

    def link(self, call: Call) -> None:
        """Put a `Use` in place of each tensor among the call's arguments."""
        if self.backlog.entries:
            self.catch_up()
        if not call.is_linked:
            call.is_linked, call.uses, call.held = True, [], []
            call.args = [each if type(each) in ATOMS else self.note(each, call) for each in call.args]
            call.kwargs = self.note(call.kwargs, call) if call.kwargs else {}

    def defer(self, call: Call, outputs: list[Tensor]) -> None:
        """Put a call of a plain training step in the backlog."""
        size = BYTES_OF_A_CALL
        for output in outputs:
            size += output.numel() * 4
            if output.requires_grad:
                call.differentiable = True
        # What was seen before, such as the data set, is alive anyway.
        for each in call.args:
            if type(each) is Tensor and id(each) not in self._values:
                size += each.numel() * 4
        backlog = self.backlog
        backlog.entries.append((call, outputs, _NOTHING, size))
        backlog.nbytes += size
        if backlog.nbytes > self.allowance:
            self._make_room()

    def defer_without_gradient(
        self, call: Call, tensors: list[Tensor], outputs: list[Tensor], written: list[Tensor] = _NOTHING
    ) -> None:
        """No backward pass will end such a call's stay, so the memory of all its `tensors` counts."""
        backlog = self.backlog
        try:
            size = call.size + backlog.new_bytes_in(tensors)
        except RuntimeError:
            # A sparse tensor does not tell its size.
            size = self.allowance + 1
        backlog.entries.append((call, outputs, written, size))
        backlog.nbytes += size
        if size > self.allowance:
            self.catch_up()
        elif backlog.nbytes > self.allowance or len(backlog.entries) > MOST_CALLS_KEPT:
            self._make_room()

    def deferred_roots(self) -> list[Root] | None:
        """The root modules that were called with a gradient, if every call with one is still deferred."""
        if not self.backlog.entries or self._has_linked_gradient:
            return None
        roots = [call.root for call, _, _, _ in self.backlog.entries if call.root and call.differentiable]
        return roots if len(roots) < 2 else list(dict.fromkeys(roots))

    def drop_deferred_with_gradient(self) -> None:
        self.backlog.entries = [entry for entry in self.backlog.entries if not entry[0].differentiable]

    def _make_room(self) -> None:
        if self.backlog.drop_oldest(self.allowance):
            # What is older still would be replayed without the calls in between.
            while self._ring:
                self._evict()
        if self.backlog.nbytes > self.allowance or len(self.backlog.entries) > MOST_CALLS_KEPT:
            self.catch_up()

    def catch_up(self) -> None:
        entries, streak, has_new_writes = self.backlog.entries, self.streak, self.has_new_writes
        with internals.functions_unobserved():
            writes_ahead = self.backlog.count_writes()
            self.backlog.keep_only([])
            for call, outputs, written, _ in entries:
                call.differentiable = False
                self.link(call)
                for tensor, use in zip(call.held, call.uses, strict=True) if writes_ahead else ():
                    if writes_ahead[memory_of(tensor)] > 0:
                        use.version, use.write = _OVERWRITTEN, self.last_write_to(tensor)
                writes_ahead.subtract(map(memory_of, written))
                self._finish(call, outputs, written)
        self.has_new_writes = has_new_writes
        # A backlog that is needed this soon has saved nothing.
        self.streak = min(self.streak, streak) if len(entries) >= LEAST_STREAK else 0

    def save_random_state(self, call: Call) -> None:
        call.random = ambient.torch_random_states()
        if generator := call.kwargs.get("generator"):
            call.random += ambient.random_states([generator])
        call.size += BYTES_OF_A_RANDOM_STATE

    def save_undo(self, call: Call, targets: list[Tensor]) -> None:
        for target in targets:
            base = internals.base_of(target)
            base = target if base is None else base
            if base.requires_grad or not internals.is_ordinary(target):
                continue
            # A counter's maker is its last increment, which cannot be run again without this.
            if target.nbytes > BYTES_OF_A_CALL:
                is_made_here = self.maker_of(base) if call.is_linked else False
                if is_made_here or self._undo_bytes + target.nbytes > self.allowance // 2:
                    continue
                self._undo_bytes += target.nbytes
            call.size += target.nbytes
            with internals.unobserved():
                call.undo = [*(call.undo or ()), (target, target.clone())]

    def finish(self, call: Call, outputs: list[Tensor], written: Iterable[Tensor] = ()) -> None:
        for target in written:
            self.weights.note_write(target)
        self._finish(call, outputs, written)

    def _finish(self, call: Call, outputs: list[Tensor], written: Iterable[Tensor]) -> None:
        if call.end_node > call.first_node:
            self._module_calls.appendleft(weakref.ref(call))
        for index, output in enumerate(outputs):
            self._remember(output, call, index)
            if output.requires_grad and internals.node_of(output) is not None:
                call.differentiable = True
        call.floating = bool(outputs) and outputs[0].is_floating_point()
        for target in written:
            if internals.is_ordinary(target):
                self.writes[target.untyped_storage()] = call
                self.has_new_writes = True
                call.differentiable = call.differentiable or internals.node_of(target) is not None
        self._choose_what_to_hold(call)
        if call.differentiable:
            self._has_linked_gradient, self.streak = True, 0
        else:
            self.streak += 1
            self._ring.append(call)
            self._ring_bytes += call.size
            while self._ring_bytes > self.allowance and self._ring:
                self._evict()

    def use(self, tensor: Tensor) -> Use:
        if self.backlog.entries:
            self.catch_up()
        value = self._values.get(id(tensor))
        # A sum of losses that is never detached would otherwise chain every step to the next.
        if value is None and (node := internals.node_of(tensor)) is not None:
            value = self._adopt(tensor, node)
        if value is None or (value.call and value.call.oldest_step < self._step - STEPS_KEPT):
            value = self._remember(tensor, None, 0)
        version = internals.version_of(tensor)
        return Use(value, version, tensor.requires_grad, self.last_write_to(tensor) if version else None)

    def last_write_to(self, tensor: Tensor) -> Call | None:
        if self.backlog.entries:
            self.catch_up()
        return self.writes.get(tensor.untyped_storage()) if self.writes and internals.is_ordinary(tensor) else None

    def take_last_write_to(self, tensor: Tensor) -> Call | None:
        """Later calls will take the tensor as it is, and not look back past this write."""
        if self.backlog.entries:
            self.catch_up()
        return (
            self.writes.pop(tensor.untyped_storage(), None) if self.writes and internals.is_ordinary(tensor) else None
        )

    def maker_of(self, tensor: Tensor) -> Call | None:
        if self.backlog.entries:
            self.catch_up()
        value = self._values.get(id(tensor))
        return value.call if value is not None and value.call is not None and value.call.live else None

    def forget(self, tensor: Tensor) -> None:
        self.catch_up()
        self._values.pop(id(tensor), None)
        self.take_last_write_to(tensor)

    def next_step(self) -> None:
        # A batch may have been prepared a step ahead.
        self.backlog.keep_only([entry for entry in self.backlog.entries if entry[0].step == self._step])
        self._step += 1
        self._undo_bytes, self._has_linked_gradient = 0, False
        while self._ring and self._ring[0].step <= self._step - STEPS_KEPT:
            self._evict()

    def clear(self) -> None:
        """Drop every reference to a tensor, the weak ones too."""
        calls = [*self._ring, *self.writes.values(), *(value.call for value in list(self._values.values()))]
        for call in [*filter(None, calls), *ancestors(filter(None, calls), lambda use: True)]:
            call.pinned = False
            call.release()
        self._values.clear()
        self._ring.clear()
        self.backlog.keep_only([])
        self.weights.clear()
        self.writes.clear()
        self._ring_bytes = 0

    def _adopt(self, tensor: Tensor, node: Any) -> Value | None:
        number = internals.number_of(node)
        for reference in self._module_calls:
            if (call := reference()) and call.live and call.first_node <= number < call.end_node:
                return self._remember(tensor, call, SideOutput(node.name(), tensor.shape, number - call.first_node))
        return None

    def _remember(self, tensor: Tensor, call: Call | None, index: int | SideOutput) -> Value:
        value = Value(tensor, self._on_death)
        value.key, value.call, value.index = id(tensor), call, index
        self._values[value.key] = value
        return value

    def note(self, item: Any, call: Call) -> Any:
        """The argument with a `Use` in place of each tensor."""
        if isinstance(item, Tensor):
            use = self.use(item)
            call.uses.append(use)
            call.held.append(item)
            return use
        kind = type(item)
        if kind in ATOMS:
            return item
        if kind is tuple or kind is list:
            return item if is_plain_data(item) else kind([self.note(each, call) for each in item])
        if kind is dict:
            return {key: self.note(each, call) for key, each in item.items()}
        call.has_opaque_arguments = True
        if kind is Opaque:
            return item
        if is_cache(item):
            return Opaque(item, {}, int(item.get_seq_length()))
        return Opaque(item, {id(each): self.note(each, call) for each in tensors_in(item) if each.requires_grad}, None)

    def _choose_what_to_hold(self, call: Call) -> None:
        held = []
        keeps_all_inputs = call.differentiable or not call.is_outermost_function
        upstream_size = 0
        for tensor, use in zip(call.held, call.uses, strict=True):
            maker = use.value.call
            if maker is not None and maker.live:
                if maker.differentiable:
                    call.oldest_step = min(call.oldest_step, maker.oldest_step)
                    upstream_size = max(upstream_size, maker.size)
                    continue
                if not keeps_all_inputs:
                    continue
            if isinstance(tensor, Parameter):
                continue
            size = tensor.nbytes if tensor.layout is torch.strided and not tensor.is_nested else 0
            # A large one is usually the data set, which stays alive by itself.
            if keeps_all_inputs or size <= self.allowance // 4:
                held.append(tensor)
                call.size += size
        call.held = held
        call.size += upstream_size

    def _evict(self) -> None:
        call = self._ring.popleft()
        self._ring_bytes -= call.size
        call.release()


def frozen(item: Any, tensors: list[Tensor]) -> Any:
    """Arguments without a gradient, as they must be kept to be linked later. Their tensors are added to `tensors`."""
    kind = type(item)
    if kind is tuple or kind is list:
        if is_plain_data(item):
            return item
        return kind([each if type(each) in ATOMS else frozen(each, tensors) for each in item])
    if isinstance(item, Tensor):
        tensors.append(item)
    elif kind is dict:
        return {key: frozen(each, tensors) for key, each in item.items()}
    elif kind not in ATOMS:
        return Opaque(item, {}, int(item.get_seq_length()) if is_cache(item) else None)
    return item


def are_plain(tensors: list[Tensor]) -> bool:
    """Whether their memory can be told, and nothing of the program's runs when they are looked at."""
    for each in tensors:  # noqa: SIM110
        if type(each) not in PLAIN_TYPES or not internals.has_storage(each):
            return False
    return True


def opaques_in(item: Any) -> list[Opaque]:
    if isinstance(item, Opaque):
        return [item]
    children = item.values() if type(item) is dict else item if type(item) in (list, tuple) else ()
    return [opaque for child in children for opaque in opaques_in(child)]


def ancestors(calls: Iterable[Call], follows: Callable[[Use], bool]) -> list[Call]:
    """The given calls, and those that they draw on through the uses that `follows` picks, in the order they ran."""
    found = {call.order: call for call in calls if call.live}
    pending = list(found.values())
    while pending:
        for use in pending.pop().uses:
            if follows(use):
                for call in (use.value.call, use.write):
                    if call is not None and call.live and call.order not in found:
                        found[call.order] = call
                        pending.append(call)
    return [found[order] for order in sorted(found)]


def sources_of(uses: Iterable[Use]) -> list[Call]:
    return [call for use in uses for call in (use.value.call, use.write) if call is not None]
