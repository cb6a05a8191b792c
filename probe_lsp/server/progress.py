"""Showing the editor how far a long read has come."""

import time
import uuid

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from probe_lsp.analysis.run import SECONDS_UNTIL_A_BAR


class Progress:
    def __init__(self, server: LanguageServer) -> None:
        self._server, self._bars = server, server.work_done_progress
        self._task: str | None = None
        self._since = 0.0
        self._token: str | None = None
        self._has_begun = False

    def show(self, task: str | None, share: float) -> None:
        """The task is None when there is nothing more to read."""
        able = self._server.client_capabilities.window
        if task != self._task:
            if self._token and self._has_begun:
                self._bars.end(self._token, types.WorkDoneProgressEnd())
            self._task, self._since, self._token, self._has_begun = task, time.monotonic(), None, False
        elif self._token is None:
            if task and able and able.work_done_progress and time.monotonic() - self._since > SECONDS_UNTIL_A_BAR:
                self._token = str(uuid.uuid4())
                self._bars.create(self._token)
        elif self._has_begun:
            self._bars.report(self._token, types.WorkDoneProgressReport(percentage=int(100 * share)))
        # The token is there once the editor has accepted it.
        elif self._token in self._bars.tokens:
            self._has_begun = True
            self._bars.begin(self._token, types.WorkDoneProgressBegin(f"probe: {task}", percentage=int(100 * share)))
