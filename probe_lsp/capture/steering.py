"""Carrying out what the run's control file asks, between steps."""

from __future__ import annotations

import threading
from pathlib import Path

from probe_lsp.capture.deep_steps import DeepSteps
from probe_lsp.capture.recorder import say
from probe_lsp.trace.control import Control, read_control


class Steering:
    def __init__(self, run: Path, deep_steps: DeepSteps) -> None:
        self._run, self._deep_steps = run, deep_steps
        self._control = Control()
        self._deep_steps_granted = 0
        self._may_go_on = threading.Event()
        self._may_go_on.set()
        # All that the training thread looks at in an ordinary step.
        self.has_news = False

    def poll(self) -> None:
        """Called in the background, so that a stalled file system cannot hold up training."""
        control = read_control(self._run)
        if control != self._control:
            self._control, self.has_news = control, True
            (self._may_go_on.clear if control.paused else self._may_go_on.set)()

    def between_steps(self, finished: int) -> None:
        if not self._may_go_on.is_set():
            say(f"probe: paused after step {finished}; `probe request resume` goes on")
            self._may_go_on.wait()
        self.has_news = False
        asked = self._control.deep_steps
        self._deep_steps.requested += max(0, asked - self._deep_steps_granted)
        self._deep_steps_granted = asked
