"""Putting all of probe's hooks between a program and torch, and taking them out again."""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from probe_lsp.capture.backward_hook import BackwardHook
from probe_lsp.capture.call_hooks import CallHooks
from probe_lsp.capture.camouflage import chain_of, hide_frames
from probe_lsp.capture.crashes import examine_crash
from probe_lsp.capture.function_mode import FunctionMode
from probe_lsp.capture.functions import Functions
from probe_lsp.capture.gate import Function, Gate
from probe_lsp.capture.notebook import running_shell
from probe_lsp.capture.optimizer_hooks import OptimizerHooks
from probe_lsp.capture.patches import Patches
from probe_lsp.capture.session import Session
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.options import Options

BATCHES_TO_LEARN_FROM = 4
_NO_THREAD = 0


class Hooks:
    def __init__(self, options: Options, in_optimizer_step: bool = False) -> None:
        """An optimizer's step that is just ending is left unseen."""
        self.session = Session(options)
        gate = self._gate = Gate(self.session, self._abandon)
        self._functions = Functions(self.session)
        self._plain_batches: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
        self._patches = Patches()
        try:
            self._install(self._patches)
        except BaseException:
            self.uninstall()
            raise
        gate.mode = FunctionMode(gate, self._functions)
        if in_optimizer_step:
            gate.thread_id = _NO_THREAD
            self._patches.handles.append(register_optimizer_step_post_hook(self._begin_watching))
        else:
            gate.watch_this_thread()

    @property
    def installed(self) -> bool:
        return self._gate.is_open

    @property
    def gate(self) -> Gate:
        return self._gate

    @internals.never_compiled
    def _begin_watching(self, *_: object) -> None:
        if not is_dynamo_compiling() and self._gate.is_open and self._gate.thread_id == _NO_THREAD:
            self._gate.watch_this_thread()

    def _install(self, patches: Patches) -> None:
        optimizer_hooks = self._optimizer_hooks = OptimizerHooks(self._gate)
        optimizer_hooks.install(patches)
        CallHooks(self._gate, self._functions, optimizer_hooks.recover).install(patches)
        BackwardHook(self._gate).install(patches)
        patches.intercept(torch.utils, "swap_tensors", self._on_swap)
        # The tracer, which torch 2.16 no longer has, names values after the variables of its caller's frame.
        if hasattr(torch.jit, "trace"):
            patches.intercept(torch.jit, "trace", self._gate.unwatched)
        for owner, name in internals.BATCH_FETCHERS:
            patches.intercept(owner, name, self._on_fetch)
        patches.replace(sys, "excepthook", self._exception_hook(sys.excepthook))
        if shell := running_shell():
            for event, hook in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
                shell.events.register(event, hook)
                patches.callback(shell.events.unregister, event, hook)
        patches.handles.append(register_module_module_registration_hook(self._on_child))
        patches.handles.append(register_module_parameter_registration_hook(self._on_parameter))

    def uninstall(self) -> None:
        self._gate.close()
        self._patches.close()
        self._patches.remove_handles()

    def close(self, stepped: Optimizer | None = None, goes_on: bool = False) -> None:
        """`stepped` has just updated the weights, and has not called its hooks yet."""
        try:
            # A fault that is found only now has no run left to stop.
            with suppress(SystemExit):
                if stepped:
                    self._gate.safely(self.session.steps.after_optimizer_step, stepped, sys._getframe(1), None)
                self._gate.safely(self.session.finish)
        finally:
            self.uninstall()
            self.session.release()
            self.session.recorder.close(goes_on)

    def examine(self, error: BaseException | None) -> None:
        """The program, a watched block or a cell has ended, perhaps in an error that a NaN caused."""
        if isinstance(error, Exception):
            with suppress(SystemExit):
                self._gate.safely(examine_crash, self.session, error)

    def _before_cell(self, _: object) -> None:
        """The last cell may have been interrupted at any point, also in the middle of a hook."""
        if self._gate.is_open and get_ident() == self._gate.thread_id:
            self._optimizer_hooks.recover()
            self._gate.reset()
        self._gate.safely(self.session.investigator.begin_cell)

    def _after_cell(self, result: Any) -> None:
        """What a cell has caused is shown under that cell."""
        self.examine(result and result.error_in_exec)
        with suppress(SystemExit):
            self._gate.safely(self.session.steps.pause)

    def _abandon(self) -> None:
        # The registered hooks stay, idle: torch may be walking their list right now.
        self._patches.close()
        self.session.release()

    def _on_fetch(self, original: Function, args: Any, kwargs: Any) -> Any:
        """A data set that only indexes and stacks, sample by sample, is left alone once that is known."""
        gate = self._gate
        if gate.is_open and torch.utils.data.get_worker_info() is not None:
            self.uninstall()
        if gate.passing or get_ident() != gate.thread_id:
            return original(*args, **kwargs)
        kind = type(args[0].dataset)
        plain_batches = self._plain_batches.get(kind, 0)
        if plain_batches >= BATCHES_TO_LEARN_FROM:
            return gate.unwatched(original, args, kwargs)
        self._functions.computed = False
        result = original(*args, **kwargs)
        self._plain_batches[kind] = -sys.maxsize if self._functions.computed else plain_batches + 1
        return result

    def _on_swap(self, original: Function, args: Any, kwargs: Any) -> Any:
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        # A view in the backlog refers to its base.
        if self.session.tape.backlog.entries or any(map(weakref.getweakrefcount, tensors)):
            self._gate.safely(self.session.forget_tensors)
        return self._gate.unwatched(original, args, kwargs)

    @internals.never_compiled
    def _on_child(self, parent: Module, name: str, child: Module | None) -> None:
        if not is_dynamo_compiling() and not self._gate.passing and get_ident() == self._gate.thread_id:
            self._gate.safely(self.session.models.note_child, parent, name, child)

    @internals.never_compiled
    def _on_parameter(self, module: Module, name: str, parameter: Tensor | None) -> None:
        if not is_dynamo_compiling() and not self._gate.passing and get_ident() == self._gate.thread_id:
            self._gate.safely(self.session.models.note_definition, module, name, sys._getframe(1))

    def _exception_hook(self, original: Callable[..., object]) -> Function:
        def excepthook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
            for each in chain_of(error):
                hide_frames(each)
            original(kind, error, error.__traceback__)
            self.examine(error)

        return excepthook
