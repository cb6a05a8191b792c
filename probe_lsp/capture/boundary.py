"""Waiting for the gap between two steps: the one place where hooks can come or go without a step being half seen."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from probe_lsp.capture.camouflage import hide_frames
from probe_lsp.capture.models import parameters_of
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.patches import Patches
from probe_lsp.capture.sites import PROBE_DIRECTORY
from probe_lsp.numerics import torch_internals as internals

# Called after an optimizer's update, while torch walks none of its lists of hooks, so that those may change.
_AFTER_UPDATE = "_optimizer_step_code"
_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__


class Boundary:
    """Calls `action` once in the training thread, with the optimizer that has just stepped, if there is one.

    Without an optimizer's step, a boundary is where a model is called again after its weights were updated by hand,
    or after a call that no backward pass can follow.
    """

    def __init__(self, action: Callable[[Optimizer | None], None], thread: threading.Thread | None = None) -> None:
        self._action, self._thread, self._pid = action, thread, os.getpid()
        self.error: Exception | None = None
        self.is_passed = threading.Event()
        self._turn = threading.Lock()
        self._last_calls = WeakIdKeyDictionary()
        self._optimized: set[int] | None = None
        self._patches = Patches()
        self._patches.replace(Optimizer, _AFTER_UPDATE, self._after_update(getattr(Optimizer, _AFTER_UPDATE)))
        self._patches.replace(Module, "__call__", self._module_call(Module.__call__))
        self._patches.intercept(torch, "compile", self._on_compile)

    def cancel(self) -> bool:
        """Return whether that was in time."""
        is_in_time = self._turn.acquire(blocking=False)
        if is_in_time:
            self._patches.close()
        return is_in_time

    # torch's profiler looks for a local named `self` in the frames of both methods.

    def _after_update(self, original: Callable[[Optimizer], None]) -> Callable[[Optimizer], None]:
        reach, is_boundary = self._reach, self._ends_an_iteration

        def after_update(self: Optimizer) -> None:
            original(self)
            if not is_dynamo_compiling():
                reach(sys._getframe(1).f_back, is_boundary, self)

        return after_update

    def _module_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        reach, is_boundary = self._reach, self._begins_an_iteration

        def __call__(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(self, *args, **kwargs)
            try:
                has_passed = reach(sys._getframe(1), is_boundary, self, (args, kwargs))
                return (Module.__call__ if has_passed else original)(self, *args, **kwargs)
            except BaseException as error:
                hide_frames(error)
                raise

        return __call__

    def _on_compile(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Before any training this is a boundary too, since probe must see a compiled function being made."""
        has_passed = self._reach(sys._getframe(2), lambda _: _has_not_trained(), None)
        return (torch.compile if has_passed else original)(*args, **kwargs)

    @internals.never_compiled
    def _reach(self, caller: FrameType | None, is_boundary: Callable[..., bool], subject: Any, *rest: Any) -> bool:
        if self._turn.locked():
            return False
        if os.getpid() != self._pid or torch.utils.data.get_worker_info() is not None:
            self.cancel()
            return False
        if self._thread and self._thread.ident != threading.get_ident() and self._thread.is_alive():
            return False
        with suppress(Exception):
            if _is_outermost(caller) and internals.is_plain_eager() and not internals.is_capturing_cuda_graph():
                with internals.functions_unobserved():
                    is_reached = is_boundary(subject, *rest)
                return is_reached and self._pass(subject if isinstance(subject, Optimizer) else None)
        return False

    def _pass(self, optimizer: Optimizer | None) -> bool:
        if not self.cancel():
            return False
        try:
            self._action(optimizer)
        except Exception as error:
            self.error = error
        finally:
            self.is_passed.set()
        return True

    def _ends_an_iteration(self, optimizer: Optimizer) -> bool:
        """Not while another optimizer is one step behind, as a generator's is after the discriminator's step."""
        count = steps_taken_by(optimizer)
        return count is None or all(steps_taken_by(each) != count - 1 for each in existing_optimizers())

    def _begins_an_iteration(self, module: Module, arguments: Any) -> bool:
        if any(each.requires_grad for each in tensors_in(arguments)):
            return False
        if _has_not_trained():
            return True
        nodes_made = internals.next_sequence_number()
        weight = next((each for each in module.parameters() if each.requires_grad), None)
        version = None if weight is None else internals.version_of(weight)
        last, self._last_calls[module] = self._last_calls.get(module), (nodes_made, version)
        if last is None:
            return False
        if last[0] == nodes_made or last[1] != version:
            return True
        if self._optimized is None:
            self._optimized = set(map(id, parameters_of(existing_optimizers())))
        return (
            weight is not None and torch.is_grad_enabled() and self._optimized.isdisjoint(map(id, module.parameters()))
        )


def existing_optimizers() -> list[Optimizer]:
    # An instance refers to its class. A list of all objects would break another thread that is building a tuple.
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = gc.get_referrers(*kinds)
    return [each for each in found if issubclass(type(each), Optimizer) and "param_groups" in each.__dict__]


def steps_taken_by(optimizer: Optimizer) -> int | None:
    state = next(iter(optimizer.state.values()), None)
    count = state.get("step") if isinstance(state, dict) else None
    return int(count) if isinstance(count, int | Tensor) else None


def _has_not_trained() -> bool:
    # Each thread counts its own nodes, and another may only be a replica's.
    return not internals.next_sequence_number() and threading.current_thread() is threading.main_thread()


def _is_outermost(frame: FrameType | None) -> bool:
    """Whether no module, optimizer, compiled function or replay is running around this frame."""
    while frame:
        code = frame.f_code
        if code is internals.MODULE_CALL_CODE or code is _STEP_CODE or code.co_name == "compile_wrapper":
            return False
        if code.co_filename.startswith(PROBE_DIRECTORY) and frame.f_globals["__name__"].endswith(".replay"):
            return False
        frame = frame.f_back
    return True
