"""The hook on autograd's engine, through which every `backward` and `autograd.grad` goes."""

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from probe_lsp.capture.gate import Function, Gate
from probe_lsp.capture.guard import Backward
from probe_lsp.capture.patches import Patches
from probe_lsp.numerics import torch_internals as internals

_PIPELINING = "torch.distributed.pipelining"


class BackwardHook:
    def __init__(self, gate: Gate) -> None:
        self._gate, self._session = gate, gate.session

    def install(self, patches: Patches) -> None:
        patches.intercept(*internals.BACKWARD_ENGINE, self._on_backward)

    def _on_backward(self, original: Function, args: Any, kwargs: Any) -> Any:
        gate, stores_gradients = self._gate, kwargs.get("accumulate_grad")
        # A reentrant checkpoint starts a backward pass inside another.
        if not gate.is_open or internals.graph_task_id() != -1:
            return original(*args, **kwargs)
        if get_ident() != gate.thread_id:
            if stores_gradients:
                self._session.note_gap("training in a second thread")
            return original(*args, **kwargs)
        if replay := self._session.investigator.replay:
            return () if stores_gradients and replay.intercepts_backward(*args[:2]) else original(*args, **kwargs)
        is_watchable = gate.is_watchable()
        was_on, passing, gate.passing = gate.suspend(), gate.passing, True
        try:
            if is_watchable and stores_gradients and self._session.weights.look:
                gate.safely(self._session.weights.before_backward)
            result = original(*args, **kwargs)
            if is_watchable:
                gate.safely(self._after, args, None if stores_gradients else result, sys._getframe(2))
            return result
        finally:
            gate.passing = passing or not gate.is_open
            gate.resume(was_on)

    def _after(self, args: Any, returned: Any, frame: FrameType) -> None:
        session = self._session
        losses, seeds, keeps_graph, creates_graph, inputs = args[:5]
        for loss in losses:
            if not isinstance(loss, Tensor):
                return
        if returned is not None:
            if session.weights.look:
                session.weights.inventory.coordinates.update(map(id, inputs))
            if creates_graph or self._gate.enclosing or not self._are_weights(inputs):
                return
            returned = {id(each): gradient for each, gradient in zip(inputs, returned, strict=True)}
        if _PIPELINING in sys.modules and _is_called_from(frame, _PIPELINING):
            session.note_gap("a pipeline schedule as a whole: each stage is checked alone, and may blame its input")
        session.steps.after_backward(
            Backward(list(losses), list(seeds), keeps_graph, returned, frame, self._gate.enclosing)
        )

    def _are_weights(self, inputs: Any) -> bool:
        """`autograd.grad` is the step's backward pass only if it is taken to update the weights by hand."""
        kind = Parameter if self._session.models.roots else Tensor
        return all(isinstance(each, kind) and each.is_leaf for each in inputs)


def _is_called_from(frame: FrameType | None, package: str) -> bool:
    while frame and not frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    return frame is not None
