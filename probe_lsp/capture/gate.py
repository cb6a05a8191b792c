"""What all hooks share: whether and where probe is watching, and the net under its own code."""

import sys
import threading
import traceback
from collections.abc import Callable
from threading import get_ident
from typing import Any

from probe_lsp.analysis.text import printable
from probe_lsp.capture.recorder import say
from probe_lsp.capture.session import Session
from probe_lsp.capture.tape import Call
from probe_lsp.numerics import torch_internals as internals

Function = Callable[..., Any]


class _ThreadLease:
    """Takes the mode off a thread as that ends: torch would drop it later, without the GIL, and might hang."""

    def __init__(self, mode: object) -> None:
        self._mode, self._thread = mode, get_ident()

    def __del__(self) -> None:
        if not sys.is_finalizing() and get_ident() == self._thread:
            internals.remove_function_mode(self._mode)


class Gate:
    """One thread is watched: the one that started probe, or else the first that trains."""

    def __init__(self, session: Session, on_failure: Callable[[], None]) -> None:
        self.session, self._on_failure = session, on_failure
        self.mode: object = None
        self.is_open = True
        # While set, every hook passes straight through: inside a call that is not deep, and inside probe itself.
        self.passing = False
        # The outermost call that is running.
        self.enclosing: Call | None = None
        self.thread = threading.current_thread()
        self.thread_id = get_ident()
        self._leases = threading.local()

    def watch_this_thread(self) -> None:
        self.thread, self.thread_id = threading.current_thread(), get_ident()
        if not hasattr(self._leases, "lease"):
            self._leases.lease = _ThreadLease(self.mode)
            internals.insert_function_mode(self.mode)

    def close(self) -> None:
        self.is_open, self.passing = False, True
        self.suspend()

    def suspend(self) -> bool:
        """Take the function mode off, and return whether it was on."""
        return internals.remove_function_mode(self.mode)

    def resume(self, was_on: bool) -> None:
        if was_on and self.is_open:
            internals.insert_function_mode(self.mode)

    def reset(self) -> None:
        """No call is running."""
        self.enclosing, self.passing = None, False
        self.suspend()
        self.resume(was_on=True)

    def is_watchable(self) -> bool:
        """Whether the tensors at hand are the watched thread's own, and real."""
        if get_ident() != self.thread_id or not internals.is_plain_eager():
            return False
        if internals.is_capturing_cuda_graph():
            self.safely(self.session.note_gap, "work inside a CUDA graph")
            return False
        return True

    def unwatched(self, original: Function, args: Any, kwargs: Any) -> Any:
        was_on = self.suspend()
        try:
            return original(*args, **kwargs)
        finally:
            self.resume(was_on)

    @internals.never_compiled
    def safely[T](self, action: Callable[..., T], *args: Any) -> T | None:
        """Run probe's own code, unseen by any function mode. If it fails, probe turns off and the program goes on."""
        if not self.is_open:
            return None
        passing, self.passing = self.passing, True
        try:
            with internals.functions_unobserved():
                return action(*args)
        except Exception as error:
            self.fail(error)
            return None
        finally:
            self.passing = passing or not self.is_open

    def fail(self, error: Exception) -> None:
        if not self.is_open:
            return
        self.close()
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        reason = printable(f"{type(error).__name__}: {error}"[:300] + f" at {frame.f_code.co_filename}:{line}")
        say(f"probe: turned off by a fault of its own, and the program goes on ({reason})")
        try:
            self._on_failure()
            self.session.note_gap(f"everything from step {self.session.clock.step} on: probe turned off ({reason})")
        except Exception:
            return
