"""The process's side of `probe attach` and `probe detach`: carrying out letters, and replying."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch.optim import Optimizer

from probe_lsp.capture.boundary import Boundary
from probe_lsp.capture.hooks import Hooks
from probe_lsp.errors import ProbeError
from probe_lsp.options import Options
from probe_lsp.trace import layout, mailbox
from probe_lsp.trace.mailbox import Letter, Reply

SECONDS_BETWEEN_LOOKS = 0.2
# A letter from before that is for an earlier process with this pid, unless it has woken this one.
LONGEST_START_NS = 60 * 10**9

Action = Callable[[Optimizer | None], None]


class Letters:
    def __init__(
        self, hooks: Callable[[], Hooks | None], attach: Callable[[Options, Optimizer | None], None], detach: Action
    ) -> None:
        self._hooks, self._attach, self._detach = hooks, attach, detach
        self.start_afresh()

    def start_afresh(self) -> None:
        self._one_at_a_time = threading.Lock()
        self._since_ns = time.time_ns() - LONGEST_START_NS
        self._last_answered = 0

    def look(self) -> None:
        """Called now and then in a watched process, so that `probe detach` needs neither ptrace nor a signal."""
        if not self._one_at_a_time.locked() and self._unanswered(self._since_ns):
            with suppress(RuntimeError):
                threading.Thread(target=self.answer, args=(self._since_ns,), name="probe-letters", daemon=True).start()

    def answer(self, since_ns: int) -> None:
        """For a background thread: it returns only once the training thread has done what was asked."""
        with self._one_at_a_time, suppress(OSError, ProbeError):
            while letter := self._unanswered(since_ns):
                self._last_answered = letter.sent
                try:
                    self._carry_out(letter)
                except Exception as error:
                    cause = str(error) if isinstance(error, ProbeError) else repr(error)
                    mailbox.send(os.getpid(), Reply(letter.sent, "failed", cause))

    def _unanswered(self, since_ns: int = 0) -> Letter | None:
        return mailbox.read(os.getpid(), Letter, max(since_ns, self._last_answered + 1))

    def _carry_out(self, letter: Letter) -> None:
        hooks = self._hooks()
        if letter.wish == "attach" and hooks is None:
            options = Options.from_json(letter.options)
            layout.check_writable(Path(options.run).parent)
            if not self._at_boundary(letter, lambda stepped: self._attach(options, stepped), None):
                return
        elif letter.wish == "detach" and hooks and not self._at_boundary(letter, self._detach, hooks.gate.thread):
            return
        reply = Reply(letter.sent, "detached")
        if hooks := self._hooks():
            # Its open trace is how others see that it is watched.
            hooks.session.recorder.drain()
            reply = Reply(letter.sent, "attached", str(hooks.session.recorder.job.run))
        mailbox.send(os.getpid(), reply)

    def _at_boundary(self, letter: Letter, action: Action, thread: threading.Thread | None) -> bool:
        """Return False if a later letter came first."""
        boundary = Boundary(action, thread)
        mailbox.send(os.getpid(), Reply(letter.sent, "queued"))
        while not boundary.is_passed.wait(SECONDS_BETWEEN_LOOKS):
            if self._unanswered() and boundary.cancel():
                return False
        if boundary.error:
            raise boundary.error
        return True
