"""Hooks on optimizers and gradient scalers. The function mode is off while they work, but for a closure."""

import sys
from threading import get_ident
from typing import Any

import torch
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from probe_lsp.capture.gate import Function, Gate
from probe_lsp.capture.patches import Patches, intercept
from probe_lsp.numerics.torch_internals import never_compiled

# These touch every parameter, and make nothing that the tape needs.
_UNWATCHED = (
    (Optimizer, "zero_grad"),
    (torch.nn.Module, "zero_grad"),
    (torch.nn.utils, "clip_grad_norm_"),
    (torch.nn.utils, "clip_grad_value_"),
    (GradScaler, "unscale_"),
    (GradScaler, "update"),
)


class OptimizerHooks:
    def __init__(self, gate: Gate) -> None:
        self._gate, self._session = gate, gate.session
        # One optimizer may wrap another.
        self._depth = 0
        self._in_closure = self._in_scaler = self._has_stepped = self._mode_is_parked = False

    def install(self, patches: Patches) -> None:
        patches.handles += [
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
        ]
        patches.intercept(Optimizer, "add_param_group", self._on_param_group)
        patches.intercept(GradScaler, "scale", self._on_scale)
        patches.intercept(GradScaler, "step", self._on_scaler_step)
        for owner, name in _UNWATCHED:
            patches.intercept(owner, name, self._gate.unwatched)

    def recover(self) -> None:
        """A model is called in mid-step: the optimizer has raised, or runs the model by itself."""
        if self._depth and not self._in_closure:
            self._depth = 0
            self._unpark_mode()

    def _is_watching(self, began_watched: bool = False) -> bool:
        if not self._gate.is_open or get_ident() != self._gate.thread_id:
            return False
        if replay := self._session.investigator.replay:
            replay.refuse_optimizer_step()
            return False
        return began_watched or self._gate.is_watchable()

    @never_compiled
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if is_dynamo_compiling() or not self._is_watching():
            return None
        if self._depth:
            self._depth += 1
            return None
        self._gate.safely(self._session.steps.before_optimizer_step, optimizer, self._in_scaler)
        self._depth, self._mode_is_parked = 1, self._gate.suspend()
        if kwargs and callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched_closure(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched_closure(args[1], optimizer), *args[2:]), kwargs
        return None

    def _watched_closure(self, closure: Function, optimizer: Optimizer) -> Function:
        def run(original: Function, args: Any, kwargs: Any) -> Any:
            self._in_closure = True
            self._unpark_mode()
            try:
                result = original(*args, **kwargs)
            finally:
                self._in_closure = False
            self._gate.safely(self._session.steps.before_optimizer_step, optimizer, self._in_scaler)
            self._mode_is_parked = self._gate.suspend()
            return result

        return intercept(closure, run)

    @never_compiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or not self._is_watching(began_watched=self._depth > 0):
            return
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            self._has_stepped = True
            self._unpark_mode()
            self._gate.safely(self._session.steps.after_optimizer_step, optimizer, sys._getframe(2), (args, kwargs))

    def _unpark_mode(self) -> None:
        self._gate.resume(self._mode_is_parked)
        self._mode_is_parked = False

    def _on_param_group(self, original: Function, args: Any, kwargs: Any) -> Any:
        result = self._gate.unwatched(original, args, kwargs)
        self._gate.safely(self._session.models.note_optimizer, args[0])
        return result

    def _on_scale(self, original: Function, args: Any, kwargs: Any) -> Any:
        if args[0].is_enabled() and not self._session.investigator.replay:
            self._session.guard.scaler = args[0]
        return original(*args, **kwargs)

    def _on_scaler_step(self, original: Function, args: Any, kwargs: Any) -> Any:
        """A step that the scaler skips counts too."""
        if not args[0].is_enabled() or self._in_scaler or not self._is_watching():
            return original(*args, **kwargs)
        self._in_scaler, self._has_stepped = True, False
        try:
            result = self._gate.unwatched(original, args, kwargs)
        finally:
            self._in_scaler = False
        if not self._has_stepped and not self._depth:
            optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
            self._gate.safely(self._session.steps.after_optimizer_step, optimizer, sys._getframe(2), None, True)
        return result
