"""Where probe gets between the program and torch. Whatever goes wrong behind these hooks only turns them off."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from probe_lsp.analysis.text import printable
from probe_lsp.capture import traits as function_traits
from probe_lsp.capture.camouflage import caller_posing_as, forget_callers, hide_frames
from probe_lsp.capture.functions import Functions
from probe_lsp.capture.guard import Backward
from probe_lsp.capture.patches import Patches, intercept
from probe_lsp.capture.recorder import say
from probe_lsp.capture.session import Session
from probe_lsp.capture.tape import Call
from probe_lsp.capture.traits import Role
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.torch_internals import never_compiled, transparent_to_compile
from probe_lsp.options import Options

T = TypeVar("T")
Function = Callable[..., Any]
is_dynamo_compiling = torch.compiler.is_dynamo_compiling

BATCHES_TO_LEARN_FROM = 4
# In evaluation these take a fused path, unless a function mode is on.
_FAST_PATH_MODULES = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
_CUDA_GRAPH = "work inside a CUDA graph"


class _Mode(TorchFunctionMode):
    is_probe = True

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks

    @never_compiled
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        try:
            traits = function_traits.known.get(func) or function_traits.learn(func)
            if traits.role is Role.INERT:
                return func(*args, **kwargs) if kwargs else func(*args)
            return self.hooks.call_function(func, traits, args, kwargs or {}, sys._getframe(1))
        except BaseException as error:
            hide_frames(error)
            raise


class _ThreadLease:
    """Takes the mode off a thread as that ends: torch would drop it later, without the GIL, and might hang."""

    def __init__(self, mode: _Mode) -> None:
        self._mode, self._thread = mode, threading.get_ident()

    def __del__(self) -> None:
        if not sys.is_finalizing() and threading.get_ident() == self._thread:
            internals.remove_function_mode(self._mode)


class Hooks:
    """One thread is watched: the one that started probe, or else the first that trains."""

    def __init__(self, options: Options) -> None:
        self.session = Session(options)
        self._functions = Functions(self.session)
        self._mode = _Mode(self)
        self.installed = True
        # While set, every hook passes straight through: inside a call that is not deep, and inside probe itself.
        self._passing = False
        self._enclosing: Call | None = None
        self._optimizers: list[Optimizer] = []
        self._in_closure = self._in_scaler = self._has_stepped = False
        self._mode_is_parked = False
        self._batches_seen: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
        self._leases = threading.local()
        self._patches = Patches()
        self._install()
        self._watch_this_thread()

    def _install(self) -> None:
        patches = self._patches
        patches.replace(Module, "__call__", self._module_call(Module.__call__))
        patches.intercept(torch, "compile", self._on_compile)
        patches.replace(*internals.FUNCTION_APPLY, classmethod(intercept(internals.apply_function, self._on_apply)))
        patches.intercept(*internals.BACKWARD_ENGINE, self._on_backward)
        patches.intercept(Optimizer, "add_param_group", self._on_param_group)
        patches.intercept(torch.amp.GradScaler, "scale", self._on_scale)
        patches.intercept(torch.amp.GradScaler, "step", self._on_scaler_step)
        patches.intercept(torch.utils, "swap_tensors", self._on_swap)
        for owner, name in internals.BATCH_FETCHERS:
            patches.intercept(owner, name, self._on_fetch)
        # These touch every parameter, and make nothing that the tape needs.
        for owner, name in (
            (Optimizer, "zero_grad"),
            (Module, "zero_grad"),
            (torch.nn.utils, "clip_grad_norm_"),
            (torch.nn.utils, "clip_grad_value_"),
            (torch.amp.GradScaler, "unscale_"),
            (torch.amp.GradScaler, "update"),
        ):
            patches.intercept(owner, name, self._unwatched)
        patches.replace(sys, "excepthook", self._exception_hook(sys.excepthook))
        for handle in (
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
            module_hooks.register_module_module_registration_hook(self._on_child),
            module_hooks.register_module_parameter_registration_hook(self._on_parameter),
        ):
            # torch walks its hooks while it runs them, so one that fails may not remove itself.
            self._patches.handles.append(handle)

    def uninstall(self, from_a_hook: bool = False) -> None:
        self.installed, self._passing = False, True
        self._patches.close()
        if not from_a_hook:
            self._patches.remove_handles()
        internals.remove_function_mode(self._mode)
        self.session.deep_steps.discard()
        self.session.guard.pending.clear()
        self.session.tape.clear()
        forget_callers()

    def close(self) -> None:
        try:
            if self.installed:
                self._safely(self.session.finish)
        except SystemExit:
            pass
        finally:
            self.uninstall()
            self.session.recorder.close()

    @never_compiled
    def _safely(self, action: Callable[..., T], *args: Any) -> T | None:
        """Run probe's own code, unseen by any function mode."""
        passing, self._passing = self._passing, True
        try:
            with internals.functions_unobserved():
                return action(*args)
        except Exception as error:
            self._turn_off(error)
            return None
        finally:
            self._passing = passing or not self.installed

    def _turn_off(self, error: Exception) -> None:
        if not self.installed:
            return
        last = error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        where = f" at {last.tb_frame.f_code.co_filename}:{last.tb_lineno}" if last else ""
        reason = printable(f"{type(error).__name__}: {error}"[:300] + where)
        say(f"probe: turned off by a fault of its own, and the program goes on ({reason})")
        try:
            self.uninstall(from_a_hook=True)
            self.session.note_gap(
                f"everything from step {self.session.clock.step} on: probe turned itself off ({reason})"
            )
        except Exception:
            self.installed = False

    # The mode

    def _watch_this_thread(self) -> None:
        self._thread = threading.current_thread()
        self._thread_id = threading.get_ident()
        if not hasattr(self._leases, "lease"):
            self._leases.lease = _ThreadLease(self._mode)
            internals.insert_function_mode(self._mode)

    def _suspend(self) -> bool:
        return internals.remove_function_mode(self._mode)

    def _resume(self, was_on: bool) -> None:
        if was_on and self.installed:
            internals.insert_function_mode(self._mode)

    def _is_watchable(self) -> bool:
        if threading.get_ident() != self._thread_id or internals.is_tracing() or internals.graph_task_id() != -1:
            return False
        if internals.is_capturing_cuda_graph():
            self._safely(self.session.note_gap, _CUDA_GRAPH)
            return False
        return True

    def call_function(
        self, function: Function, traits: function_traits.Traits, args: Any, kwargs: Any, frame: FrameType
    ) -> Any:
        call = caller_posing_as(frame)
        if self._passing or traits.role in (Role.PASSES, Role.IMPORTS) or not self._is_watchable():
            return call(function, args, kwargs)
        functions, outermost, pending = self._functions, self._enclosing is None, None
        if (
            traits.role is Role.WRITES
            or (outermost and traits.is_random)
            or (kwargs and ("out" in kwargs or "inplace" in kwargs))
        ):
            pending = self._safely(functions.before, function, traits, args, kwargs, frame, outermost)
        result = call(function, args, kwargs)
        if not self.installed:
            return result
        if outermost:
            self._safely(functions.after_outermost, function, traits, args, kwargs, frame, pending, result)
        else:
            self._safely(functions.after_inner, traits, args, kwargs, frame, pending, result)
        return result

    @transparent_to_compile
    def _unwatched(self, original: Function, args: Any, kwargs: Any) -> Any:
        was_on = self._suspend()
        try:
            return original(*args, **kwargs)
        finally:
            self._resume(was_on)

    # Calls of modules, compiled callables and autograd functions

    def _module_call(self, original: Function) -> Function:
        """As `intercept`, with a shorter way for the inner modules of a guarded step."""
        investigator = self.session.investigator

        @transparent_to_compile
        def __call__(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            try:
                if not self._passing:
                    return self._call(original, module, type(module).__name__, args, kwargs, sys._getframe(1))
                if investigator.replay and threading.get_ident() == self._thread_id:
                    return investigator.replay.call_module(original, module, args, kwargs)
                return original(module, *args, **kwargs)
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

    @transparent_to_compile
    def _on_compiled_call(self, original: Function, args: Any, kwargs: Any) -> Any:
        if self._passing:
            return original(*args, **kwargs)
        return self._call(None, original, getattr(original, "__name__", "compiled"), args, kwargs, sys._getframe(2))

    @transparent_to_compile
    def _on_apply(self, original: Function, args: Any, kwargs: Any) -> Any:
        if self._passing:
            return original(*args, **kwargs)
        return self._call(None, original.__get__(None, args[0]), "apply", args[1:], kwargs, sys._getframe(2))  # type: ignore[attr-defined]

    @transparent_to_compile
    def _call(self, invoke: Function | None, callee: Any, name: str, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """`invoke` is torch's own `Module.__call__` if the callee is a module."""
        all_args = (callee, *args) if invoke else args
        function = invoke or callee
        if not self._admits(callee):
            return function(*all_args, **kwargs)
        outer, functions = self._enclosing, self._functions
        call = outer or self._safely(self.session.enter_call, callee, name, args, kwargs, frame)
        if call is None:
            return function(*all_args, **kwargs)
        is_deep = outer is not None or self.session.wants_deep_call(call)
        looks_inside = is_deep and invoke is not None and _can_look_inside(callee)
        if invoke:
            functions.modules.append((call.root and call.root.paths.get(id(callee))) or self._module_name(callee))
        inputs = self._safely(functions.before_opaque, args, kwargs, frame) if is_deep and not looks_inside else None
        was_on = not looks_inside and self._suspend()
        self._enclosing, self._passing = call, not looks_inside or not self.installed
        try:
            result = function(*all_args, **kwargs)
            if inputs is not None and self.installed:
                self._safely(functions.after_opaque, name, inputs, frame, result)
        except Exception:
            self.session.failed_call = call
            raise
        finally:
            self._enclosing, self._passing = outer, not self.installed
            self._resume(was_on)
            if invoke:
                functions.modules.pop()
        if outer is None and self.installed:
            self._safely(self.session.leave_call, call, result)
        return result

    @never_compiled
    def _admits(self, callee: Any) -> bool:
        if threading.get_ident() != self._thread_id and self._may_change_thread(callee):
            self._watch_this_thread()
        if not self._is_watchable():
            return False
        if self._optimizers and not self._in_closure and self._enclosing is None:
            # The optimizer raised, or calls the model by itself.
            self._optimizers.clear()
            self._unpark_mode()
        return True

    def _may_change_thread(self, callee: Any) -> bool:
        if self._enclosing or internals.graph_task_id() != -1 or not isinstance(callee, Module):
            return False
        if not self._thread.is_alive() or not self.session.models.roots:
            return True
        return not self.session.clock.has_trained and callee.training and torch.is_grad_enabled()

    def _module_name(self, module: Module) -> str:
        return self._functions.modules[-1] if self._functions.modules else type(module).__name__

    # Backward

    @transparent_to_compile
    def _on_backward(self, original: Function, args: Any, kwargs: Any) -> Any:
        replay = self.session.investigator.replay
        stores = kwargs.get("accumulate_grad")
        if threading.get_ident() != self._thread_id or internals.graph_task_id() != -1 or not self.installed:
            if stores and self.installed and internals.graph_task_id() == -1:
                self.session.note_gap("training in a second thread")
            return original(*args, **kwargs)
        if replay:
            return () if stores and replay.intercepts_backward(args[0], args[1]) else original(*args, **kwargs)
        is_watchable = self._is_watchable()
        was_on, passing, self._passing = self._suspend(), self._passing, True
        try:
            result = original(*args, **kwargs)
            if is_watchable:
                self._safely(self._after_backward, args, None if stores else result, sys._getframe(2))
            return result
        finally:
            self._passing = passing or not self.installed
            self._resume(was_on)

    def _after_backward(self, args: Any, returned: Any, frame: FrameType) -> None:
        losses, seeds, keeps_graph, creates_graph, inputs = args[:5]
        if not all(isinstance(each, Tensor) for each in losses):
            return
        if returned is not None:
            # `autograd.grad` is the step's backward pass only if it is taken for the weights, to update them by hand.
            is_for_weights = all(isinstance(each, Tensor) and each.is_leaf for each in inputs) and (
                all(isinstance(each, torch.nn.Parameter) for each in inputs) or not self.session.models.roots
            )
            if creates_graph or not is_for_weights or self._enclosing:
                return
            returned = {id(each): gradient for each, gradient in zip(inputs, returned, strict=True)}
        place = self.session.sites.place(frame)
        if "torch.distributed.pipelining" in sys.modules and _is_called_from(frame, "torch.distributed.pipelining"):
            self.session.note_gap("a pipeline schedule: each stage is checked alone, and may blame what it was sent")
        self.session.after_backward(Backward(list(losses), list(seeds), keeps_graph, returned, place, self._enclosing))

    # Optimizers

    def _is_watching_optimizer(self) -> bool:
        if not self.installed or threading.get_ident() != self._thread_id:
            return False
        if replay := self.session.investigator.replay:
            replay.refuse_optimizer_step()
            return False
        return self._is_watchable()

    @never_compiled
    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if is_dynamo_compiling() or not self._is_watching_optimizer():
            return None
        if any(each is optimizer for each in self._optimizers[:-1]):
            self._optimizers.clear()
        is_outermost = not self._optimizers
        if is_outermost:
            self._safely(self.session.before_optimizer_step, optimizer, self._in_scaler)
            self._mode_is_parked = self._suspend() or self._mode_is_parked
        self._optimizers.append(optimizer)
        if is_outermost and callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched_closure(kwargs["closure"], optimizer)}
        if is_outermost and len(args) > 1 and callable(args[1]):
            return (args[0], self._watched_closure(args[1], optimizer), *args[2:]), kwargs
        return None

    def _watched_closure(self, closure: Function, optimizer: Optimizer) -> Function:
        @transparent_to_compile
        def run(original: Function, args: Any, kwargs: Any) -> Any:
            self._in_closure = True
            self._unpark_mode()
            try:
                result = original(*args, **kwargs)
            finally:
                self._in_closure = False
            if self.installed:
                self._safely(self.session.before_optimizer_step, optimizer, self._in_scaler)
            self._mode_is_parked = self._suspend()
            return result

        return intercept(closure, run)

    @never_compiled
    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or not self._is_watching_optimizer():
            return
        if self._optimizers:
            self._optimizers.pop()
        if not self._optimizers:
            self._has_stepped = True
            self._unpark_mode()
            can_repeat = len(args) == 1 and not any(kwargs.values())
            self._safely(self.session.after_optimizer_step, optimizer, sys._getframe(1), can_repeat)

    def _unpark_mode(self) -> None:
        self._resume(self._mode_is_parked)
        self._mode_is_parked = False

    def _on_param_group(self, original: Function, args: Any, kwargs: Any) -> Any:
        result = self._unwatched(original, args, kwargs)
        if self.installed:
            self._safely(self.session.models.note_optimizer, args[0])
        return result

    @transparent_to_compile
    def _on_scale(self, original: Function, args: Any, kwargs: Any) -> Any:
        if args[0].is_enabled():
            self.session.guard.scaler = args[0]
        return original(*args, **kwargs)

    @transparent_to_compile
    def _on_scaler_step(self, original: Function, args: Any, kwargs: Any) -> Any:
        if not args[0].is_enabled() or self._in_scaler or not self._is_watching_optimizer():
            return original(*args, **kwargs)
        self._in_scaler, self._has_stepped = True, False
        try:
            result = self._unwatched(original, args, kwargs)
        finally:
            self._in_scaler = False
        if not self._has_stepped and self.installed and not self._optimizers:
            optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
            self._safely(self.session.after_optimizer_step, optimizer, sys._getframe(2), False, True)
        return result

    # The rest

    def _on_fetch(self, original: Function, args: Any, kwargs: Any) -> Any:
        """A data set that only indexes and stacks, sample by sample, is left alone once that is known."""
        if self.installed and torch.utils.data.get_worker_info() is not None:
            self.uninstall()
        if self._passing or threading.get_ident() != self._thread_id:
            return original(*args, **kwargs)
        kind = type(args[0].dataset)
        plain_batches = self._batches_seen.get(kind, 0)
        if plain_batches >= BATCHES_TO_LEARN_FROM:
            return self._unwatched(original, args, kwargs)
        self._functions.computed = False
        result = original(*args, **kwargs)
        self._batches_seen[kind] = -sys.maxsize if self._functions.computed else plain_batches + 1
        return result

    def _on_swap(self, original: Function, args: Any, kwargs: Any) -> Any:
        if self.installed:
            self._safely(self.session.forget_tensors)
        return self._unwatched(original, args, kwargs)

    @never_compiled
    def _on_child(self, parent: Module, name: str, child: Module | None) -> None:
        if not is_dynamo_compiling() and not self._passing and threading.get_ident() == self._thread_id:
            self._safely(self.session.models.note_child, parent, name, child)

    @never_compiled
    def _on_parameter(self, module: Module, name: str, parameter: Tensor | None) -> None:
        if not is_dynamo_compiling() and not self._passing and threading.get_ident() == self._thread_id:
            self._safely(self.session.models.note_definition, module, name, sys._getframe(1))

    def _exception_hook(self, original: Callable[..., object]) -> Function:
        def excepthook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
            hide_frames(error)
            original(kind, error, error.__traceback__)
            if self.installed and isinstance(error, Exception):
                self._safely(self.session.examine_crash, error)

        return excepthook


def _can_look_inside(module: Module) -> bool:
    if isinstance(module, _FAST_PATH_MODULES) and not module.training:
        return False
    return not (internals.is_compiled_module(module) or isinstance(module, torch.jit.ScriptModule))


def _is_called_from(frame: FrameType | None, package: str) -> bool:
    while frame and not frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    return frame is not None
