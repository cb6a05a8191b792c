"""Hooks on the calls that are taken as a whole: of modules, compiled callables, autograd functions and transforms."""

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from probe_lsp.capture.camouflage import hide_frames
from probe_lsp.capture.functions import Functions
from probe_lsp.capture.gate import Function, Gate
from probe_lsp.capture.patches import Patches, intercept
from probe_lsp.capture.tape import Call
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.torch_internals import never_compiled

# In evaluation these take a fused path, unless a function mode is on.
_FAST_PATH_MODULES = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


class CallHooks:
    def __init__(self, gate: Gate, functions: Functions, before_outermost: Callable[[], None]) -> None:
        self._gate, self._session, self._functions = gate, gate.session, functions
        self._before_outermost = before_outermost

    def install(self, patches: Patches) -> None:
        patches.replace(Module, "__call__", self._module_call(Module.__call__))
        patches.intercept(torch, "compile", self._on_compile)
        patches.replace(*internals.FUNCTION_APPLY, classmethod(intercept(self._traced_apply(), self._on_apply)))
        for owner, name, transform in internals.TRANSFORMS:
            patches.intercept(owner, name, functools.partial(self._on_transform, transform))

    def _module_call(self, original: Function) -> Function:
        """As `intercept`, with a shorter way for the inner modules of a guarded step."""
        gate, investigator, call = self._gate, self._session.investigator, self._call

        # torch's profiler takes the local named `self` in this frame for the module.
        def __call__(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(self, *args, **kwargs)
            try:
                if not gate.passing:
                    return call(original, self, type(self).__name__, args, kwargs, sys._getframe(1))
                if investigator.replay and get_ident() == gate.thread_id:
                    return investigator.replay.call_module(original, self, args, kwargs)
                return original(self, *args, **kwargs)
            except BaseException as error:
                hide_frames(error)
                raise

        return __call__

    def _on_compile(self, original: Function, args: Any, kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        given = args[0] if args else kwargs.get("model")
        if given is None or isinstance(compiled, Module | type) or compiled is given:
            return compiled
        return intercept(compiled, self._on_compiled_call)

    def _on_compiled_call(self, original: Function, args: Any, kwargs: Any) -> Any:
        if self._gate.passing:
            return original(*args, **kwargs)
        return self._call(None, original, getattr(original, "__name__", "compiled"), args, kwargs, sys._getframe(2))

    def _traced_apply(self) -> Function:
        """An alias of the patched `apply` outlives the patch, and torch.compile knows only the class's own."""
        gate, native = self._gate, internals.apply_function

        @functools.wraps(native)
        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            return native(cls, *args, **kwargs) if gate.is_open else cls.apply(*args, **kwargs)

        return apply

    def _on_apply(self, _: Function, args: Any, kwargs: Any) -> Any:
        original: Any = internals.apply_function
        if self._gate.passing:
            return original(*args, **kwargs)
        return self._call(None, original.__get__(None, args[0]), "apply", args[1:], kwargs, sys._getframe(2))

    def _on_transform(self, name: str, original: Function, args: Any, kwargs: Any) -> Any:
        if self._gate.passing or self._gate.enclosing:
            return original(*args, **kwargs)
        return self._call(None, original, name, args, kwargs, sys._getframe(2))

    def _call(self, invoke: Function | None, callee: Any, name: str, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """`invoke` is torch's own `Module.__call__` if the callee is a module."""
        gate, session, functions = self._gate, self._session, self._functions
        function, all_args = (invoke, (callee, *args)) if invoke else (callee, args)
        outer = gate.enclosing
        call = self._enter(outer, callee, name, args, kwargs, frame)
        if call is None:
            return gate.unwatched(function, all_args, kwargs)
        is_deep = outer is not None or call.is_deep
        looks_inside = is_deep and invoke is not None and _can_look_inside(callee)
        scope = functions.scope
        if is_deep and invoke:
            path = (call.root and call.root.paths.get(id(callee))) or scope.module or name
            functions.enter_module(path, frame)
        inputs = gate.safely(functions.before_opaque, args, kwargs, frame) if is_deep and not looks_inside else None
        leave = result = None
        if is_deep and session.recording:
            leave = gate.safely(session.recording.enter, callee, name, functions.scope.module, args, kwargs, frame)
        was_on = not looks_inside and gate.suspend()
        gate.enclosing, gate.passing = call, not looks_inside or not gate.is_open
        try:
            result = function(*all_args, **kwargs)
            if inputs is not None:
                gate.safely(
                    functions.after_opaque, "checkpoint" if _is_checkpoint(callee) else name, inputs, frame, result
                )
        except Exception:
            session.calls.failed = call
            raise
        finally:
            if leave:
                gate.safely(leave, result)
            gate.enclosing, gate.passing, functions.scope = outer, not gate.is_open, scope
            gate.resume(was_on)
        if outer is None:
            gate.safely(session.calls.leave, call, result)
        return result

    @never_compiled
    def _enter(
        self, outer: Call | None, callee: Any, name: str, args: Any, kwargs: Any, frame: FrameType
    ) -> Call | None:
        """The outermost call that this one is, or is part of; None if it cannot be watched."""
        gate = self._gate
        if outer is not None and get_ident() == gate.thread_id:
            return None if internals.is_diverted() else outer
        if get_ident() != gate.thread_id and self._may_change_thread(callee):
            gate.watch_this_thread()
        if not gate.is_watchable():
            return None
        self._before_outermost()
        return gate.safely(self._session.calls.enter, callee, name, args, kwargs, frame)

    def _may_change_thread(self, callee: Any) -> bool:
        if self._gate.enclosing or not internals.is_plain_eager() or not isinstance(callee, Module):
            return False
        if not self._gate.thread.is_alive() or not self._session.models.roots:
            return True
        return not self._session.clock.has_trained and callee.training and torch.is_grad_enabled()


def _is_checkpoint(callee: Any) -> bool:
    return "Checkpoint" in getattr(getattr(callee, "__self__", None), "__name__", "")


def _can_look_inside(module: Module) -> bool:
    if not module.training and isinstance(module, _FAST_PATH_MODULES):
        return False
    return not (internals.is_compiled_module(module) or isinstance(module, torch.jit.ScriptModule))
