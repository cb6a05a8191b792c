"""`probe_lsp.save` and `probe_lsp.record`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import get_ident
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling

import probe_lsp
from probe_lsp.capture import lifecycle
from probe_lsp.capture.gate import Gate
from probe_lsp.capture.recorder import say
from probe_lsp.capture.recording.chooser import Chooser
from probe_lsp.capture.recording.recording import recording_of
from probe_lsp.errors import OptionError
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.recording_plan import plan_from


def save(value: object, name: str, with_gradient: bool) -> None:
    if not isinstance(name, str) or not name:
        raise OptionError(f"a saved value needs a name, as in save(value, 'hidden'), and not a {type(name).__name__}")
    if is_dynamo_compiling():
        _leave_out_of_the_graph()
    else:
        _save(value, name, with_gradient)


@contextmanager
def record(detail: str, choices: dict[str, Any]) -> Iterator[str]:
    plan = plan_from(detail, choices)
    with probe_lsp.watch() as run:
        hooks = lifecycle.current()
        earlier = hooks and hooks.gate.safely(_choose, hooks.gate, Chooser(plan))
        try:
            yield run
        finally:
            if hooks and earlier:
                hooks.gate.safely(_choose, hooks.gate, earlier)


def _choose(gate: Gate, chooser: Chooser) -> Chooser:
    recording = recording_of(gate.session)
    if gate.enclosing and not gate.enclosing.is_deep:
        recording.complain("a block to record that begins inside a module: put `record` around the model's call")
    recording.has_begun = True
    return recording.choose(chooser)


@internals.called_while_compiling
def _leave_out_of_the_graph() -> None:
    """Taking the value would change what is fused, and with that the results."""
    if hooks := lifecycle.current():
        hooks.gate.safely(_complain, hooks.gate, "values to save inside a compiled region")


@internals.never_compiled
def _save(value: object, name: str, with_gradient: bool) -> None:
    hooks = lifecycle.current()
    if hooks is None:
        _say_that_nothing_is_saved()
        return
    gate = hooks.gate
    if gate.session.investigator.replay:
        return
    if internals.is_tracing() or internals.is_capturing_cuda_graph():
        gate.safely(_complain, gate, "values to save inside a traced, transformed or captured region")
    elif get_ident() == gate.thread_id or internals.graph_task_id() != -1:
        gate.safely(_save_in, gate, value, name, sys._getframe(), with_gradient)
    else:
        # Not through the gate, which belongs to the watched thread.
        _complain(gate, "values to save in a second thread")


def _save_in(gate: Gate, value: object, name: str, frame: FrameType, with_gradient: bool) -> None:
    in_call = gate.enclosing is not None or internals.graph_task_id() != -1
    recording_of(gate.session).save(value, name, frame, with_gradient, in_call)


def _complain(gate: Gate, gap: str) -> None:
    recording_of(gate.session).complain(gap)


@cache
def _say_that_nothing_is_saved() -> None:
    say("probe: save() does nothing while probe is not watching: use `probe run`, or call probe_lsp.start()")
