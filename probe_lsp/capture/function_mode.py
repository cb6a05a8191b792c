"""The torch function mode. It is on outside modules, and inside them only in a deep step."""

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from probe_lsp.capture.camouflage import Callers, hide_frames
from probe_lsp.capture.functions import Functions
from probe_lsp.capture.gate import Function, Gate
from probe_lsp.capture.nests import IMMUTABLE_ARGUMENTS
from probe_lsp.capture.short_way import ShortWay
from probe_lsp.capture.sites import Place
from probe_lsp.capture.tape import LEAST_STREAK
from probe_lsp.capture.traits import Role, known, learn
from probe_lsp.numerics import torch_internals as internals

_INERT, _COMPUTES, _READS, _WRITES = Role.INERT, Role.COMPUTES, Role.READS, Role.WRITES
_UNRECORDED = (Role.PASSES, Role.IMPORTS)
_MARKS, _RESHAPES = Role.MARKS, Role.RESHAPES


class FunctionMode(TorchFunctionMode):
    is_probe = True

    def __init__(self, gate: Gate, functions: Functions) -> None:
        self._gate, self._functions, self._tape = gate, functions, gate.session.tape
        self._callers, self._short_way = Callers(gate.session.sites), ShortWay(gate, functions)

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
            if role is _MARKS or role is _RESHAPES:
                # The calls that were put off must be linked to the tensor as they saw it.
                if self._tape.backlog.entries:
                    self._record(self._tape.catch_up)
                if role is _MARKS:
                    return call(func, args, kwargs)
            if role is _READS:
                result = call(func, args, kwargs)
                kind = type(result)
                is_ordinary = (
                    result - result == 0 if kind is float else kind is bool and not self._functions.is_testing()
                )
                if gate.enclosing is None and (gate.session.guard.pending or not is_ordinary):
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
                return self._short_way.call_in_training(call, func, traits, args, kwargs, place or self._place(frame))
            tape, short_way = self._tape, self._short_way
            is_short = (tape.defers or tape.streak >= LEAST_STREAK) and short_way.is_open()
            pending = begun = None
            if is_write or traits.is_random:
                if is_short:
                    begun = short_way.begin(func, traits, args, kwargs, place or self._place(frame))
                if not begun:
                    pending = self._record(self._functions.before_outermost, func, traits, args, kwargs, frame)
            result = call(func, args, kwargs)
            if begun:
                short_way.end(traits, begun, result)
            elif not (
                is_short
                and role is _COMPUTES
                and not (is_write or traits.is_random)
                and short_way.takes(func, traits, args, kwargs, place or self._place(frame), result)
            ):
                self._record(self._functions.after_outermost, func, traits, args, kwargs, frame, pending, result)
            return result
        except BaseException as error:
            hide_frames(error)
            raise

    def _record(self, action: Function, *args: Any) -> Any:
        return self._gate.safely(action, *args) if self._gate.is_watchable() else None

    def _place(self, frame: FrameType) -> Place:
        return self._gate.session.sites.place(frame)
