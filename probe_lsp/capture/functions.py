"""Recording the torch functions that the program calls: on the tape if outermost, and in a deep step wherever."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from probe_lsp.capture.deep import DeepStep, Inputs
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.session import Session, is_bad_number
from probe_lsp.capture.tape import Call
from probe_lsp.capture.traits import Role, Traits, written_tensors
from probe_lsp.numerics import torch_internals as internals

_SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__")
_FINITENESS_TESTS = ("isnan", "isinf", "isfinite")
_DEEPEST_TEST = 3


class Pending:
    """What had to be noted before a call, since the call destroys it."""

    __slots__ = ("call", "inputs", "written")

    def __init__(self, written: list[Tensor]) -> None:
        self.written = written
        self.call: Call | None = None
        self.inputs: Inputs | None = None


class Functions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._tape, self._sites, self._deep_steps = session.tape, session.sites, session.deep_steps
        self._keeps_frames = session.options.on_fault == "pdb"
        self.modules: list[str] = []
        self.computed = False

    def before(
        self, function: Callable[..., Any], traits: Traits, args: Any, kwargs: Any, frame: FrameType, outermost: bool
    ) -> Pending:
        pending = Pending(written_tensors(traits, args, kwargs))
        if outermost:
            call = pending.call = self._begin(function, traits, args, kwargs, frame)
            if traits.is_random:
                self._tape.save_random_state(call)
            self._tape.save_undo(call, pending.written)
        if pending.written and (deep := self._deep_step()):
            with internals.unobserved():
                pending.inputs = deep.inputs([*args, *kwargs.values()], *self._where(frame))
                deep.before_write()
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
        if traits.role is Role.READS:
            return self._after_read(args[0], result, frame)
        if traits.role is Role.RESHAPES:
            return self._tape.forget(args[0])
        if traits.role is Role.BINDS:
            return self._after_bind(traits, args[1], frame)
        written = pending.written if pending else []
        outputs = tensors_in(result)
        if not written and (not outputs or (args and result is args[0])):
            return None
        call = (pending and pending.call) or self._begin(function, traits, args, kwargs, frame)
        uses_parameter = call.modes[0] and any(
            use.requires_grad and each.is_leaf for each, use in zip(call.held, call.uses, strict=True)
        )
        self._tape.finish(call, outputs, written)
        self.computed = self.computed or not traits.only_moves
        if uses_parameter and call.differentiable:
            session.before_forward()
        if self._deep_steps.current:
            self.after_inner(traits, args, kwargs, frame, pending, result)
        if not call.differentiable and call.floating and not outputs[0].dim():
            self._check_scalar(call, traits, outputs[0])
        return None

    def after_inner(
        self, traits: Traits, args: Any, kwargs: Any, frame: FrameType, pending: Pending | None, result: Any
    ) -> None:
        deep = self._deep_step()
        if deep is None or traits.role in (Role.READS, Role.RESHAPES, Role.BINDS):
            return
        outputs = pending.written if pending and pending.written else tensors_in(result)
        if not outputs or (args and result is args[0] and not (pending and pending.written)):
            return
        site, module = self._where(frame)
        with internals.unobserved():
            if pending is not None and pending.inputs is not None:
                deep.add(traits.name, site, module, pending.inputs, outputs)
            else:
                inputs = deep.inputs([*args, *kwargs.values()] if kwargs else args, site, module)
                deep.add(traits.name, site, module, inputs, outputs, args[0] if traits.only_moves and args else None)

    def before_opaque(self, args: Any, kwargs: Any, frame: FrameType) -> Inputs | None:
        """For a call that a deep step takes as a whole, such as a compiled one."""
        deep = self._deep_step()
        if deep is None:
            return None
        with internals.unobserved():
            inputs = deep.inputs(tensors_in([args, kwargs]), *self._where(frame))
            deep.before_write()
        return inputs

    def after_opaque(self, name: str, inputs: Inputs, frame: FrameType, result: Any) -> None:
        if deep := self._deep_step():
            with internals.unobserved():
                outputs = [each for each in tensors_in(result) if not isinstance(each, Parameter)]
                deep.add(name, *self._where(frame), inputs, outputs)

    def _deep_step(self) -> DeepStep | None:
        deep = self._deep_steps.current
        return None if deep is None or deep.is_paused or deep.is_full() else deep

    def _where(self, frame: FrameType) -> tuple[int, str]:
        place = self._sites.place(frame)
        return (place.site or self._sites.site(place)).id, self.modules[-1] if self.modules else ""

    def _begin(self, function: Callable[..., Any], traits: Traits, args: Any, kwargs: Any, frame: FrameType) -> Call:
        call = self._tape.begin(function, traits.name, self._sites.place(frame), args, kwargs)
        call.is_outermost_function = True
        if self._keeps_frames:
            call.stop = self._sites.stop(frame)
        return call

    def _check_scalar(self, call: Call, traits: Traits, scalar: Tensor) -> None:
        """A validation loss, or a term of its running sum, which may be read only when the tape has moved on."""
        if traits.is_loss and not call.modes[0]:
            self._session.guard.check_outputs(call, [scalar], self._session.clock.step)
        elif traits.name in _SUMS and type(scalar) is Tensor and scalar.is_cpu and is_bad_number(scalar.item()):
            self._session.note_scalar(scalar, call.place)

    def _after_read(self, tensor: Tensor, value: Any, frame: FrameType) -> None:
        if type(value) is bool:
            scalar = self._tested_scalar(self._tape.maker_of(tensor))
            if scalar is not None and is_bad_number(scalar.item()):
                self._session.note_scalar(scalar, self._sites.place(frame))
        elif is_bad_number(value) or (
            type(value) is str
            and tensor.numel() == 1
            and ("nan" in value or "inf" in value)
            and is_bad_number(tensor.item())
        ):
            self._session.note_scalar(tensor, self._sites.place(frame))

    def _tested_scalar(self, call: Call | None) -> Tensor | None:
        """The loss in `if torch.isnan(loss):`, which a program drops before any backward pass."""
        for _ in range(_DEEPEST_TEST):
            if call is None or not call.uses:
                break
            if call.name in _FINITENESS_TESTS:
                tested = call.uses[0].value()
                return tested if tested is not None and tested.numel() == 1 else None
            call = call.uses[0].value.call
        return None

    def _after_bind(self, traits: Traits, value: Tensor | None, frame: FrameType) -> None:
        if value is not None and self._tape.maker_of(value):
            call = self._begin(_identity, traits, (value,), {}, frame)
            self._tape.finish(call, [], [value])


def _identity(value: Tensor) -> Tensor:
    return value
