"""What the server tells the editor unasked, and only when it has changed."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from probe_lsp.analysis.text import printable
from probe_lsp.server.diagnostics import diagnostics_by_uri, spots_of
from probe_lsp.server.follower import Follower
from probe_lsp.server.progress import Progress
from probe_lsp.server.views import describe_run

SECONDS_BETWEEN_REDRAWS = 0.25


class Publisher:
    def __init__(self, server: LanguageServer) -> None:
        self._server, self._progress = server, Progress(server)
        self._diagnostics: dict[str, list[types.Diagnostic]] = {}
        self._said: set[tuple[object, str]] = set()
        self._status: dict[str, Any] = {}
        # What the hints and lenses, and the side view, were last drawn from.
        self._in_text: object = None
        self._in_views: object = None
        self._revision = 0
        self._redrawn_at = 0.0
        self._is_waiting = False

    def publish(self, follower: Follower) -> None:
        diagnostics = diagnostics_by_uri(follower.shown) if follower.shown else {}
        for uri in diagnostics.keys() | self._diagnostics.keys():
            if diagnostics.get(uri) != self._diagnostics.get(uri):
                params = types.PublishDiagnosticsParams(uri, diagnostics.get(uri, []))
                self._server.text_document_publish_diagnostics(params)
        self._diagnostics = diagnostics
        for topic, text in _complaints(follower):
            if (follower.wanted, topic) not in self._said:
                self._said.add((follower.wanted, topic))
                self.say(text, types.MessageType.Warning)
        self.redraw_soon(follower)

    def redraw_soon(self, follower: Follower) -> None:
        if not self._is_waiting:
            self._is_waiting = True
            delay = self._redrawn_at + SECONDS_BETWEEN_REDRAWS - time.monotonic()
            asyncio.get_running_loop().call_later(max(0.0, delay), self._redraw, follower)

    def reopen(self, uri: str) -> None:
        """Some editors drop a document's diagnostics when it is closed."""
        self._diagnostics.pop(uri, None)

    def say(self, text: str, kind: types.MessageType) -> None:
        self._server.window_show_message(types.ShowMessageParams(kind, f"probe: {without_links(text)}"))

    def _redraw(self, follower: Follower) -> None:
        self._is_waiting, self._redrawn_at = False, time.monotonic()
        shown = follower.shown
        history = shown and shown.history
        findings = [(each.id, each.severity) for each in shown.report.findings] if shown else []
        state = shown and shown.run.state
        in_text = (shown, history, history and history.revision, findings, state, follower.settings)
        being_read = {path for path, (run, _) in follower.listed.items() if run.is_reading}
        in_views = (in_text, self._diagnostics, follower.runs, follower.pinned, shown and shown.report.gaps, being_read)
        self._progress.show(*follower.progress() or (None, 1.0))
        if in_text != self._in_text:
            self._ask_for_new_hints()
        self._revision += in_views != self._in_views
        self._in_text, self._in_views = in_text, in_views
        run = describe_run(shown.run.path, shown.run, shown.report, follower) if shown else None
        if (status := {"run": run, "revision": self._revision}) != self._status:
            self._status = status
            self._server.protocol.notify("probe/status", status)

    def _ask_for_new_hints(self) -> None:
        able = self._server.client_capabilities.workspace
        if able and able.inlay_hint and able.inlay_hint.refresh_support:
            self._server.workspace_inlay_hint_refresh(None)
        if able and able.code_lens and able.code_lens.refresh_support:
            self._server.workspace_code_lens_refresh(None)


def without_links(text: str) -> str:
    """VS Code makes a link of `[label](target)` in a message, and a target can be a command."""
    return printable(text).replace("](", "] (")


def _complaints(follower: Follower) -> Iterator[tuple[str, str]]:
    """Each with a topic, which is raised once for a run."""
    shown = follower.shown
    if follower.failure:
        yield "unreadable", follower.failure
    if not shown:
        return
    if shown.settings_error:
        yield shown.settings_error, shown.settings_error
    for damage in shown.damage():
        yield "unreadable", f"in run {shown.run.path.name}, {damage}"
    for finding in shown.report.findings:
        place = finding.location
        # A notebook's cells are found when it is opened.
        is_in_a_file = place and not place.file.startswith("<") and "ipykernel" not in place.file
        if place and is_in_a_file and finding.severity != "info" and not spots_of(finding, shown):
            yield "elsewhere", f"{finding.rule} is in {place.file}, which is not here: set a path mapping for it"
