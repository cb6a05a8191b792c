"""Carrying out what the run's control file asks, between steps."""

import math
import threading
from collections.abc import Callable
from pathlib import Path

from probe_lsp.capture.deep_steps import DeepSteps
from probe_lsp.capture.meeting import Meeting
from probe_lsp.capture.peers import PATIENCE_SECONDS
from probe_lsp.capture.ranks import Ranks
from probe_lsp.capture.recorder import say
from probe_lsp.trace.control import Control, read_control


class Steering:
    def __init__(self, run: Path, deep_steps: DeepSteps, ranks: Callable[[], Ranks | None] = lambda: None) -> None:
        self._run, self._deep_steps, self._ranks = run, deep_steps, ranks
        self._control = Control()
        self._granted = Control()
        self.on_perturb: Callable[[int, str], None] = lambda steps, modes: None
        self._meeting: Meeting | None = None
        self._changed = threading.Condition()
        # All that the training thread looks at in an ordinary step.
        self.has_news = False

    def poll(self) -> None:
        """Called in the background, so that a stalled file system cannot hold up training."""
        ranks = self._ranks()
        control = read_control(ranks.peers.job.run if ranks else self._run)
        if control == self._control:
            return
        meeting = None
        if ranks and (control.paused or _steps_asked(control) != _steps_asked(self._granted)):
            meeting = Meeting(ranks.peers, control.requests, math.inf if control.paused else PATIENCE_SECONDS)
        with self._changed:
            earlier, self._meeting = self._meeting, meeting
            self._control, self.has_news = control, True
            self._changed.notify()
        if earlier:
            earlier.end()
        if meeting:
            threading.Thread(target=meeting.attend, name="probe-meeting", daemon=True).start()

    def between_steps(self, finished: int) -> None:
        has_said = False
        while True:
            with self._changed:
                control, meeting = self._control, self._meeting
            if meeting and not meeting.hold():
                return
            with self._changed:
                if control is not self._control:
                    continue
                self._meeting = None
                if not control.paused:
                    self.has_news = False
                    break
                if not has_said:
                    has_said, ranks = True, self._ranks()
                    who = f"probe rank {ranks.peers.rank}" if ranks else "probe"
                    say(f"{who}: paused after step {finished}; `probe request resume` goes on")
                self._changed.wait()
        granted, self._granted = self._granted, control
        self._deep_steps.requested += max(0, control.deep_steps - granted.deep_steps)
        if (owed := control.perturbed_steps - granted.perturbed_steps) > 0:
            self.on_perturb(owed, control.perturb_modes)


def _steps_asked(control: Control) -> tuple[int, int]:
    return control.deep_steps, control.perturbed_steps
