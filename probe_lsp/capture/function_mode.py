"""The torch function mode. It is on outside modules, and inside them only in a deep step."""

from __future__ import annotations

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from probe_lsp.capture import ambient
from probe_lsp.capture.camouflage import Callers, hide_frames
from probe_lsp.capture.functions import Functions
from probe_lsp.capture.gate import Function, Gate
from probe_lsp.capture.nests import IMMUTABLE_ARGUMENTS, tensors_in
from probe_lsp.capture.sites import Place
from probe_lsp.capture.traits import Role, Traits, known, learn
from probe_lsp.numerics import torch_internals as internals

_INERT, _COMPUTES, _READS, _WRITES = Role.INERT, Role.COMPUTES, Role.READS, Role.WRITES
_UNRECORDED = (Role.PASSES, Role.IMPORTS)


class FunctionMode(TorchFunctionMode):
    is_probe = True

    def __init__(self, gate: Gate, functions: Functions) -> None:
        self._gate, self._functions, self._tape = gate, functions, gate.session.tape
        self._callers = Callers(gate.session.sites)

    @internals.never_compiled
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        try:
            traits = known.get(func) or learn(func)
            role, gate = traits.role, self._gate
            if role is _INERT:
                return func(*args, **kwargs) if kwargs else func(*args)
            frame = sys._getframe(1)
            call, place = self._callers.at(frame)
            kwargs = kwargs or {}
            if gate.passing or role in _UNRECORDED or get_ident() != gate.thread_id:
                return call(func, args, kwargs)
            if role is _READS:
                result = call(func, args, kwargs)
                is_ordinary_number = type(result) is float and result - result == 0
                if gate.enclosing is None and (gate.session.guard.pending or not is_ordinary_number):
                    self._record(self._functions.after_read, args[0], result, frame)
                return result
            is_write = role is _WRITES or (kwargs and (kwargs.get("out") is not None or kwargs.get("inplace") is True))
            if gate.enclosing is not None:
                if internals.is_diverted():
                    return call(func, args, kwargs)
                pending = gate.safely(self._functions.before_inner, traits, args, kwargs, frame) if is_write else None
                result = call(func, args, kwargs)
                gate.safely(self._functions.after_inner, traits, args, kwargs, frame, place, pending, result)
                return result
            if (
                self._tape.defers
                and role is _COMPUTES
                and not is_write
                and is_grad_enabled()
                and IMMUTABLE_ARGUMENTS.issuperset(map(type, args))
                and (not kwargs or IMMUTABLE_ARGUMENTS.issuperset(map(type, kwargs.values())))
            ):
                return self._call_and_defer(call, func, traits, args, kwargs, place or self._place(frame))
            pending = None
            if is_write or traits.is_random:
                pending = self._record(self._functions.before_outermost, func, traits, args, kwargs, frame)
            result = call(func, args, kwargs)
            self._record(self._functions.after_outermost, func, traits, args, kwargs, frame, pending, result)
            return result
        except BaseException as error:
            hide_frames(error)
            raise

    def _record(self, action: Function, *args: Any) -> Any:
        return self._gate.safely(action, *args) if self._gate.is_watchable() else None

    def _place(self, frame: FrameType) -> Place:
        return self._gate.session.sites.place(frame)

    def _call_and_defer(
        self, call: Function, func: Function, traits: Traits, args: Any, kwargs: Any, place: Place
    ) -> Any:
        """The short way through a plain training step, whose calls are rarely needed again."""
        random = ambient.torch_random_states() if traits.is_random and not internals.is_capturing_cuda_graph() else None
        result = call(func, args, kwargs)
        try:
            outputs = [result] if type(result) is Tensor else tensors_in(result)
            if outputs and not (args and result is args[0]):
                entry = self._tape.open(func, traits.name, place, args, kwargs)
                entry.random, entry.is_outermost_function = random, True
                self._tape.defer(entry, outputs)
                if not traits.only_moves:
                    self._functions.computed = True
        except Exception as error:
            self._gate.fail(error)
        return result
