"""The dispatch mode of a replay: it follows non-finite values from operator to operator."""

import bisect
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probe_lsp.analysis import operators
from probe_lsp.analysis.evidence import Argument, Event, Kind
from probe_lsp.analysis.reasons import ROUNDS_TO_ZERO_BELOW
from probe_lsp.capture import collectives
from probe_lsp.capture.fence import Fence, Refusal
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.replayed_calls import ReplayedCalls
from probe_lsp.capture.sites import Place, Sites, Stop
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import dtype_name, host_copy, shape_of
from probe_lsp.numerics.statistics import measure
from probe_lsp.trace.records import Operand, Phase

MOST_SAVED_BYTES = 32 << 20
MOST_ROWS = 256
# These take only a shape from their first argument.
_IGNORE_FIRST = frozenset({"copy", "fill", "zero", "full_like", "new_full"}) | operators.UNINITIALISED
_TAKE_AN_EPSILON = ("add", "clamp", "clamp_min", "maximum")


class _Context(NamedTuple):
    """What an operator was part of, in the user's terms."""

    op: str
    place: Place
    module: str | None
    arguments: list[Argument]
    stop: Stop | None


@dataclass(slots=True)
class _Memory:
    """What is known about one storage. Views share it, and so need no events of their own."""

    made_here: bool
    event: int | None = None
    lost_epsilon: float | None = None
    # None while code that no mode sees, such as a custom kernel, may be filling it.
    operands: dict[tuple[Any, ...], Operand] | None = field(default_factory=dict)


class Tracker(internals.DispatchMode):
    def __init__(self, sites: Sites, fence: Fence, deadline: float, keeps_frames: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sites, self._fence, self._deadline, self._keeps_frames = sites, fence, deadline, keeps_frames
        self.events: list[Event] = []
        self.saved_inputs: dict[int, list[Tensor]] = {}
        self.calls = ReplayedCalls()
        self.stops: dict[int, Stop] = {}
        self.stored_tensors: dict[int, Tensor] = {}
        # The replay sets these as it goes.
        self.boundary: FrameType | None = None
        self.outer_place = Place(None, None)
        self.outer_stop: Stop | None = None
        self.modules: list[str] = []
        self.phase: Phase = "forward"
        self.batch_size: int | None = None
        self.backward_is_ahead = False
        self.made: list[weakref.ref[Tensor]] = []
        self.exchange: collectives.Exchange | None = None
        # What is found out about other ranks: the events that came from them, and the last that was sent their way.
        self.communicates = self.has_unseen_write = False
        self.received: set[int] = set()
        self.sent: int | None = None
        self._memories = WeakIdKeyDictionary()
        self._names = WeakIdKeyDictionary()
        self._node_numbers: list[int] = []
        self._forward_contexts: list[_Context] = []
        self._saved_bytes = 0

    def name(self, tensor: Tensor, kind: Kind, name: str) -> None:
        self._names[_storage_of(tensor)] = (kind, name, tensor)

    def source_of(self, tensor: Tensor) -> int | None:
        """The event behind a tensor's non-finite values, if it has any."""
        operand = self._operand(tensor, cached=False)
        return self._source(tensor, operand) if operand.stats.nonfinite else None

    def inherit(self, tensor: Tensor, twin: Tensor) -> None:
        """Give one of the program's own tensors the history of its replayed twin."""
        if (event := self.source_of(twin)) is not None:
            self._memory(tensor).event = event
        elif measure(tensor).nonfinite:
            # Something that is not on the tape, such as a collective, has filled it since.
            self.communicates = self.has_unseen_write = True

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "device_mesh") for kind in types):
            raise Refusal("the code computes with distributed tensors, which communicate unseen")
        result = self._run(op, args, kwargs or {})
        self.made += map(weakref.ref, tensors_in(result))
        return result

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        namespace, raw_name = internals.operator_name(op)
        if namespace in collectives.NAMESPACES:
            if raw_name in collectives.WAITS:
                return self._run(torch.ops.aten.clone.default, args[:1], {})
            return self._communicate(op, args)
        if time.monotonic() > self._deadline:
            raise Refusal("it took longer than its time budget")
        if (op.is_view and raw_name != "lift_fresh") or namespace == "profiler":
            return op(*args, **kwargs)
        name = operators.canonical(raw_name)
        written = tensors_in(internals.written_arguments(op, args, kwargs))
        self._protect(op, name, written, args)
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._fence.preserve([generator])

        keywords = [each for key, each in kwargs.items() if key != "out"]
        given = _numbers_and_tensors([*args[name in _IGNORE_FIRST or raw_name == "lift_fresh" :], *keywords])
        arguments = [self._argument(each) for each in given]
        # An operator that writes in place leaves no other trace of its input.
        before = [each.clone() if any(each is target for target in written) else each for each in given]
        result = op(*args, **kwargs)
        self.calls.note(op, args, kwargs, given, before, result)

        context, is_derivative = self._context(raw_name, arguments)
        fresh_outputs = [each for each in tensors_in(result) if not any(each is target for target in written)]
        for output in fresh_outputs:
            self._memories[_storage_of(output)] = self._memories.get(_storage_of(output)) or _Memory(made_here=True)
        for output in (*written, *fresh_outputs):
            if output.is_floating_point() or output.is_complex():
                self._follow(op, name, output, given, before, arguments, context, is_derivative)
        return result

    def _communicate(self, op: Any, args: tuple[Any, ...]) -> Any:
        self.communicates = True
        collective = collectives.collective_of(op, args)
        arguments = [self._argument(each) for each in collective.inputs]
        for argument, tensor in zip(arguments, collective.inputs, strict=True):
            if argument.operand and argument.operand.stats.nonfinite:
                argument.source = self._source(tensor, argument.operand)
                # -Inf is more likely a mask.
                self.sent = (
                    argument.source if argument.operand.stats.nan or argument.operand.stats.posinf else self.sent
                )
        if self.exchange is None:
            raise Refusal(collectives.ALONE)
        self._protect(op, collective.kind, [each for each in collective.outputs if each is not collective.fresh], ())
        has_bad_part = self.exchange.carry_out(collective)
        context, _ = self._context(collective.kind, arguments)
        for output in collective.outputs:
            memory = self._memory(output)
            memory.made_here |= output is collective.fresh
            memory.operands = {}
            if (operand := self._operand(output)).stats.nonfinite:
                memory.event = len(self.events)
                is_received = has_bad_part and all(each.source is None for each in arguments)
                site = self._sites.site(context.place)
                self.events.append(
                    Event(
                        "call", context.op, operand, site, context.module, self.phase, arguments, is_opaque=is_received
                    )
                )
                self.received |= {memory.event} if is_received else set()
            elif output.nbytes >= output.untyped_storage().nbytes():
                memory.event = None
        return collective.result

    def _protect(self, op: Any, name: str, written: list[Tensor], args: tuple[Any, ...]) -> None:
        for target in written:
            if self._memory(target).made_here:
                continue
            if torch.Tag.inplace_view in op.tags:
                raise Refusal("the code reshapes one of the program's own tensors in place")
            joins_graph = (
                torch.is_grad_enabled() and "norm" not in name and any(t.requires_grad for t in tensors_in(args))
            )
            if joins_graph and (self.backward_is_ahead or not target.requires_grad):
                raise Refusal("the code writes values with a gradient into one of the program's own tensors")
            self._fence.protect(target)

    def _follow(
        self,
        op: Any,
        name: str,
        output: Tensor,
        given: list[Any],
        before: list[Any],
        arguments: list[Argument],
        context: _Context,
        is_derivative: bool,
    ) -> None:
        memory = self._memory(output)
        memory.operands = {}
        if name in operators.UNINITIALISED and memory.made_here and internals.is_ordinary(output):
            # What the memory held the first time is gone, so make every read of it show.
            output.fill_(float("nan"))
            memory.operands = None
        operand = self._operand(output)
        memory.lost_epsilon = _lost_epsilon(name, operand, arguments)
        covers_storage = not internals.is_ordinary(output) or output.nbytes >= output.untyped_storage().nbytes()
        if not operand.stats.nonfinite:
            memory.event = None if covers_storage else memory.event
            return

        arguments = [replace(each) for each in arguments]
        is_pointwise = torch.Tag.pointwise in op.tags and all(map(internals.is_ordinary, tensors_in([output, before])))
        bad = _bad_elements(output) if internals.is_ordinary(output) else None
        unexplained = bad if is_pointwise else None
        for argument, tensor, earlier in zip(arguments, given, before, strict=True):
            if argument.operand and tensor is earlier and not argument.operand.stats.nonfinite:
                # Measured afresh, in case a kernel that no mode sees has written to it.
                argument.operand = self._operand(tensor, cached=memory.event is not None or bool(self.events))
            if argument.operand and argument.operand.stats.nonfinite:
                if bad is not None and unexplained is not None:
                    carried = _bad_elements(earlier).to(bad.device)
                    unexplained = unexplained & ~carried
                    if not (carried & bad).any():
                        continue
                argument.source = self._source(tensor, argument.operand)
        if not covers_storage and memory.event is not None:
            arguments.append(Argument(self.events[memory.event].output, source=memory.event))

        memory.event = len(self.events)
        in_backward = is_derivative or (internals.running_node_number() is not None and not torch.is_grad_enabled())
        event = Event(
            "call",
            context.op,
            operand,
            self._sites.site(context.place),
            context.module,
            "backward" if in_backward else self.phase,
            arguments,
            fresh=unexplained is not None and bool(unexplained.any()),
            rows=None if self._are_weights(given) else self._rows(bad),
            forward_arguments=context.arguments if is_derivative else None,
        )
        self.events.append(event)
        if context.stop:
            self.stops[memory.event] = context.stop
        has_nan_source = any(each.source is not None and each.operand and each.operand.stats.nan for each in arguments)
        may_be_origin = (
            event.fresh or all(each.source is None for each in arguments) or (operand.stats.nan and not has_nan_source)
        )
        self.calls.keep(self.events, output, bool(may_be_origin))
        if may_be_origin and name not in operators.UNINITIALISED:
            self._save_inputs(memory.event, tensors_in(before))

    def _context(self, op: str, arguments: list[Argument]) -> tuple[_Context, bool]:
        """The operator's own context or, in one of torch's derivatives, that of the forward call."""
        frame = sys._getframe(3)
        place = self._sites.place(frame, self.boundary)
        node = internals.running_node_number()
        position = bisect.bisect_left(self._node_numbers, node) if node is not None else len(self._node_numbers)
        forward = self._forward_contexts[position] if position < len(self._node_numbers) else None
        is_derivative = forward is not None and not self._runs_python_in_backward(frame)
        if forward and is_derivative:
            context = forward
        else:
            outer = forward.place if forward else self.outer_place
            if place.user is None:
                place = self._sites.within(outer, place)
            stop = (self._sites.stop(frame, self.boundary) or self.outer_stop) if self._keeps_frames else None
            module = self.modules[-1] if self.modules else forward and forward.module
            context = _Context(op, place, module, arguments, stop)
        # An operator's node is made just before it runs. An in-place one may first clone its input for the backward.
        number = internals.next_sequence_number() - 1
        if op != "clone" and (not self._node_numbers or number > self._node_numbers[-1]):
            self._node_numbers.append(number)
            self._forward_contexts.append(context)
        return context, is_derivative

    def _runs_python_in_backward(self, frame: FrameType | None) -> bool:
        """Whether a custom backward, a hook or a checkpoint's second forward lies between the engine and here."""
        while frame is not None and frame.f_code is not internals.ENGINE_CODE:
            if self._sites.stop(frame, frame.f_back) or frame.f_code.co_name == "forward":
                return True
            frame = frame.f_back
        return False

    def _argument(self, value: Any) -> Argument:
        if not isinstance(value, Tensor):
            return Argument(number=float(value))
        return Argument(self._operand(value), lost_epsilon=self._memory(value).lost_epsilon)

    def _operand(self, tensor: Tensor, cached: bool = True) -> Operand:
        operands = (
            self._memory(tensor).operands if internals.is_ordinary(tensor) and tensor.is_floating_point() else None
        )
        key = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype) if operands is not None else ()
        if operands is not None and cached and key in operands:
            return operands[key]
        operand = Operand(dtype_name(tensor), shape_of(tensor), measure(tensor))
        if operands is not None:
            operands[key] = operand
        return operand

    def _memory(self, tensor: Tensor) -> _Memory:
        return self._memories.setdefault(_storage_of(tensor), _Memory(made_here=False))  # type: ignore[no-any-return]

    def _source(self, tensor: Tensor, operand: Operand) -> int:
        memory = self._memory(tensor)
        if memory.event is None:
            memory.event = len(self.events)
            kind, name, stored = self._names.get(_storage_of(tensor), ("data", "input", tensor))
            rows = self._rows(_bad_elements(tensor)) if kind == "data" and internals.is_ordinary(tensor) else None
            self.events.append(Event(kind, name, operand, rows=rows))
            self.stored_tensors[memory.event] = stored
        return memory.event

    def _are_weights(self, given: list[Any]) -> bool:
        tensors = tensors_in(given)
        return bool(tensors) and all(_storage_of(each) in self._names for each in tensors)

    def _rows(self, bad: Tensor | None) -> list[int] | None:
        if bad is None or not bad.dim() or bad.shape[0] != self.batch_size:
            return None
        return bad.reshape(bad.shape[0], -1).any(1).nonzero().flatten()[:MOST_ROWS].tolist()

    def _save_inputs(self, event: int, tensors: list[Tensor]) -> None:
        size = (
            sum(each.nbytes for each in tensors) if all(map(internals.is_ordinary, tensors)) else MOST_SAVED_BYTES + 1
        )
        if self._saved_bytes + size <= MOST_SAVED_BYTES:
            self._saved_bytes += size
            self.saved_inputs[event] = [host_copy(each) for each in tensors]


MakeTracker = Callable[[Sites, Fence, float, bool], Tracker]


def _storage_of(tensor: Tensor) -> object:
    is_plain = internals.has_storage(tensor) and not internals.is_wrapper_subclass(tensor)
    return tensor.untyped_storage() if is_plain else tensor


def _bad_elements(tensor: Tensor) -> Tensor:
    return ~(tensor.float() if tensor.dtype.itemsize == 1 else tensor).isfinite()


def _numbers_and_tensors(values: list[Any]) -> list[Any]:
    return [each for value in values for each in ([value] if type(value) in (int, float) else tensors_in(value))]


def _lost_epsilon(name: str, output: Operand, arguments: list[Argument]) -> float | None:
    if not output.stats.zero:
        return None
    least = ROUNDS_TO_ZERO_BELOW.get(output.dtype, 0.0) if name in _TAKE_AN_EPSILON else 0.0
    lost = (
        each.lost_epsilon or (each.number if each.number and 0 < each.number <= least else None) for each in arguments
    )
    return next(filter(None, lost), None)
