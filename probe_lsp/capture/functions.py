"""Recording the torch functions that the program calls: on the tape if outermost, and in a deep step wherever."""

import math
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from probe_lsp.analysis.deep_flow import OPAQUE
from probe_lsp.capture.deep import DeepStep, Inputs
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.session import Session
from probe_lsp.capture.sites import MOST_PLACES, Place
from probe_lsp.capture.tape import Call
from probe_lsp.capture.traits import Role, Traits, written_tensors
from probe_lsp.capture.weight_writes import ALIASING
from probe_lsp.numerics import torch_internals as internals

SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__")
FINITENESS_TESTS = ("isnan", "isinf", "isfinite")
_DEEPEST_TEST = 3
_CALLS_FROM_A_TEST_TO_ITS_ANSWER = 32


class Pending:
    """What had to be noted before a call, since the call destroys it."""

    __slots__ = ("call", "inputs", "written")

    def __init__(self, written: list[Tensor]) -> None:
        self.written = written
        self.call: Call | None = None
        self.inputs: Inputs | None = None


class Scope:
    """A module call that is running in a deep step."""

    __slots__ = ("caller", "module", "outer", "place")

    def __init__(self, module: str, caller: FrameType | None, outer: Scope | None) -> None:
        self.module, self.caller, self.outer = module, caller, outer
        self.place: Place | None = None


class Functions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._tape, self._sites, self._deep_steps = session.tape, session.sites, session.deep_steps
        self._keeps_frames = session.options.on_fault == "pdb"
        self.scope = Scope("", None, None)
        self._places_in_forwards: dict[tuple[int, int, Place], tuple[Place, CodeType]] = {}
        # Set whenever an outermost call does more than move values.
        self.computed = False
        self._last_test = -math.inf

    # Outside any module

    def before_outermost(
        self, function: Callable[..., Any], traits: Traits, args: Any, kwargs: Any, frame: FrameType
    ) -> Pending:
        pending = self.before_inner(traits, args, kwargs, frame)
        call = pending.call = self._begin(function, traits, args, kwargs, frame)
        if traits.is_random:
            self._tape.save_random_state(call)
        self._tape.save_undo(call, pending.written)
        return pending

    def after_outermost(
        self,
        function: Callable[..., Any],
        traits: Traits,
        args: Any,
        kwargs: Any,
        frame: FrameType,
        pending: Pending | None,
        result: Any,
    ) -> None:
        session = self._session
        if session.guard.pending:
            session.guard.resolve(wait=False)
        if traits.role is Role.RESHAPES:
            self._tape.forget(args[0])
            return
        if traits.role is Role.BINDS:
            if args[1] is not None and self._tape.maker_of(args[1]):
                call = self._begin(_identity, traits, args[1:], {}, frame)
                if traits.name == "grad":
                    self._tape.finish(call, [], args[1:])
                else:
                    self._tape.finish(call, [] if isinstance(args[0], Parameter) else [args[0]], args[:1])
            return
        written = pending.written if pending else []
        outputs = tensors_in(result)
        if not written and (not outputs or (args and result is args[0])):
            if session.recording:
                session.recording.after_function(traits, args, kwargs, frame, result)
            return
        call = (pending and pending.call) or self._begin(function, traits, args, kwargs, frame)
        uses_parameter = any([each.requires_grad and internals.is_leaf(each) for each in call.held])  # noqa: C419
        self._tape.finish(call, outputs, written)
        self.computed = self.computed or not traits.only_moves
        if traits.name in FINITENESS_TESTS:
            self.note_test()
        elif traits.name in ALIASING and args:
            self._tape.weights.note_alias(args[0], result)
        if uses_parameter and call.differentiable:
            session.steps.before_forward()
        if self._deep_steps.current or session.recording:
            self.after_inner(traits, args, kwargs, frame, call.place, pending, result)
        if not call.differentiable and call.floating and not outputs[0].dim():
            self._check_scalar(call, traits, outputs[0])

    def note_test(self) -> None:
        self._last_test = self._tape.order

    def is_testing(self) -> bool:
        """Whether one of the last few calls asked if a tensor is finite."""
        return self._tape.order - self._last_test < _CALLS_FROM_A_TEST_TO_ITS_ANSWER

    def after_read(self, tensor: Tensor, value: Any, frame: FrameType) -> None:
        if self._session.guard.pending:
            self._session.guard.resolve(wait=False)
        scalar: Tensor | None = tensor
        if type(value) is bool:
            scalar = self._tested_scalar(self._tape.maker_of(tensor))
        elif not _is_bad(value) and not (type(value) is str and ("nan" in value or "inf" in value)):
            return
        if scalar is not None and scalar.numel() == 1 and not scalar.is_meta and _is_bad(scalar.item()):
            self._session.calls.note_scalar(scalar, self._sites.place(frame))

    def _begin(self, function: Callable[..., Any], traits: Traits, args: Any, kwargs: Any, frame: FrameType) -> Call:
        call = self._tape.open(function, traits.name, self._sites.place(frame), args, kwargs)
        self._tape.link(call)
        call.is_outermost_function = True
        if self._keeps_frames:
            call.stop = self._sites.stop(frame)
        return call

    def _check_scalar(self, call: Call, traits: Traits, scalar: Tensor) -> None:
        """A validation loss, or a term of its running sum, which may be read only when the tape has moved on."""
        if traits.is_loss and not call.modes[0]:
            self._session.guard.check_outputs(call, [scalar], self._session.clock.step)
        elif traits.name in SUMS:
            self.check_sum(scalar, call.place)

    def check_sum(self, scalar: Tensor, place: Place) -> None:
        if type(scalar) is Tensor and scalar.is_cpu and _is_bad(scalar.item()):
            self._session.calls.note_scalar(scalar, place)

    def _tested_scalar(self, call: Call | None) -> Tensor | None:
        """The loss in `if torch.isnan(loss):`, which a program drops before any backward pass."""
        for _ in range(_DEEPEST_TEST):
            if call is None or not call.uses:
                break
            if call.name in FINITENESS_TESTS:
                return call.uses[0].value()
            call = call.uses[0].value.call
        return None

    # In a deep step

    def enter_module(self, path: str, frame: FrameType) -> None:
        self.scope = Scope(path, frame, self.scope)
        if deep := self._deep_step():
            deep.calls[path] += 1

    def before_inner(self, traits: Traits, args: Any, kwargs: Any, frame: FrameType) -> Pending:
        pending = Pending(written_tensors(traits, args, kwargs))
        if pending.written:
            pending.inputs = self._inputs_before_write([*args, *kwargs.values()], frame)
            if recording := self._session.recording:
                recording.before_write(traits, args, kwargs, frame)
        return pending

    def after_inner(
        self,
        traits: Traits,
        args: Any,
        kwargs: Any,
        frame: FrameType,
        place: Place | None,
        pending: Pending | None,
        result: Any,
    ) -> None:
        deep = self._deep_step()
        if deep is not None and pending is not None and pending.inputs is not None:
            site, module = self._site(frame, place), self.scope.module
            deep.add(traits.name, site, module, pending.inputs, pending.written)
            self._deep_steps.signatures.note(traits.function, traits.name, site, module, args, kwargs)
        elif deep is not None and traits.role is Role.COMPUTES and not (args and result is args[0]):
            outputs = [result] if type(result) is Tensor else tensors_in(result)
            site, module = self._site(frame, place) if outputs else 0, self.scope.module
            if outputs and not (
                traits.only_rearranges and args and deep.add_rearrangement(traits.name, site, module, args[0], result)
            ):
                inputs = deep.inputs([*args, *kwargs.values()] if kwargs else args, site, module, traits.only_moves)
                deep.add(traits.name, site, module, inputs, outputs)
                self._deep_steps.signatures.note(traits.function, traits.name, site, module, args, kwargs)
        if recording := self._session.recording:
            recording.after_function(traits, args, kwargs, frame, result)

    def before_opaque(self, args: Any, kwargs: Any, frame: FrameType) -> Inputs | None:
        """For a call that a deep step takes as a whole, such as a compiled one."""
        return self._inputs_before_write(tensors_in([args, kwargs]), frame)

    def after_opaque(self, name: str, inputs: Inputs, frame: FrameType, result: Any) -> None:
        if deep := self._deep_step():
            outputs = [each for each in tensors_in(result) if not isinstance(each, Parameter)]
            deep.add(OPAQUE + name, self._site(frame), self.scope.module, inputs, outputs)

    def _inputs_before_write(self, args: list[Any], frame: FrameType) -> Inputs | None:
        deep = self._deep_step()
        if deep is None:
            return None
        inputs = deep.inputs(args, self._site(frame), self.scope.module)
        deep.before_write()
        return inputs

    def _deep_step(self) -> DeepStep | None:
        deep = self._deep_steps.current
        return deep if deep is not None and deep.is_recording else None

    def _site(self, frame: FrameType, place: Place | None = None) -> int:
        place = place or self._place_in(self.scope, frame)
        return (place.site or self._sites.site(place)).id

    def _place_in(self, scope: Scope, frame: FrameType) -> Place:
        """The stack is walked only up to the module's own call, whose place is found once."""
        if scope.caller is None or scope.outer is None:
            return self._sites.place(frame)
        # Nothing but torch lies between a module's own `forward` and its call.
        caller = frame.f_back
        is_forward = caller is not None and caller.f_code is internals.MODULE_CALL_CODE
        scope.place = scope.place or self._place_in(scope.outer, scope.caller)
        key = (id(frame.f_code), frame.f_lasti, scope.place)
        if is_forward and (known := self._places_in_forwards.get(key)):
            return known[0]
        place = self._sites.place(frame, scope.caller)
        if place.user is None:
            place = self._sites.within(scope.place, place)
        if is_forward and len(self._places_in_forwards) < MOST_PLACES:
            self._places_in_forwards[key] = (place, frame.f_code)
        return place


def _is_bad(value: Any) -> bool:
    return type(value) is float and not math.isfinite(value)


def _identity(value: Tensor) -> Tensor:
    return value
