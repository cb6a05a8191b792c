"""Keeping the shown run up to date: which one it is, and when to read it again."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from probe_lsp.analysis.report import Report
from probe_lsp.analysis.run import Run
from probe_lsp.daemon.watcher import Watcher
from probe_lsp.errors import ProbeError
from probe_lsp.server.documents import Documents
from probe_lsp.server.dumps import EditorSettings, dump_directories, in_workspace, runs_in
from probe_lsp.server.shown import Shown
from probe_lsp.source.folders import Folders
from probe_lsp.trace import layout

SECONDS_BETWEEN_RESCANS = 3.0
# A long trace is read in slices, so that requests are answered meanwhile.
SECONDS_OF_A_SLICE = 0.005
# After an update the server rests this many times as long, which bounds its share of a core however busy the run.
REST = 4
LONGEST_REST = 1.0

log = logging.getLogger(__name__)


class Follower:
    """Lives on the event loop. `on_update` is called after every look, whether or not it found anything new."""

    def __init__(self, documents: Documents, on_update: Callable[[], None]) -> None:
        self.folders, self.documents, self._on_update = Folders([]), documents, on_update
        self.settings = EditorSettings()
        self.pinned: Path | None = None
        self.runs: list[Path] = []
        self.wanted: Path | None = None
        # The other runs, as the side view last listed them.
        self.listed: dict[Path, tuple[Run, Report]] = {}
        self.shown: Shown | None = None
        # Why the run that should be shown is not.
        self.failure: str | None = None
        self._loop = asyncio.get_running_loop()
        self._watcher = Watcher(self._on_change, SECONDS_BETWEEN_RESCANS)
        self._directories: list[Path] = []
        self._wants_rescan = self._is_scheduled = self._is_reading = False
        self._rested_at = 0.0

    def close(self) -> None:
        self._watcher.close()

    def update(self, rescan: bool = False) -> None:
        rescan, self._wants_rescan = rescan or self._wants_rescan, False
        try:
            if rescan:
                self.failure = None
                self._rescan()
            if self.shown:
                self.shown.refresh()
                if self.shown.is_outdated:
                    self._on_change(None)
        except (ProbeError, OSError) as error:
            self.shown, self.failure = None, str(error)
        if not self._is_reading:
            self._is_reading = True
            self._loop.call_soon(self._read_history)
        self._on_update()

    def _rescan(self) -> None:
        self._directories = dump_directories(self.folders, self.settings)
        self.runs = runs_in(self._directories)
        if self.pinned not in self.runs:
            self.pinned = None
        wanted = self.wanted = self.pinned or next(iter(self.runs), None)
        folders = dict.fromkeys([*self.folders.roots, *self._directories], False)
        self._watcher.watch(folders | ({wanted: True} if wanted else {}))
        if wanted != (self.shown and self.shown.run.path) or (self.shown and self.shown.is_outdated):
            self.shown = Shown(wanted, self.folders, self.documents) if wanted else None
            log.info("showing %r", str(wanted))
        if self.shown:
            mappings = self.settings.path_mappings.items()
            self.shown.look_around({old: str(in_workspace(new, self.folders)) for old, new in mappings})

    def _read_history(self) -> None:
        self._is_reading = False
        history = self.shown and self.shown.history
        if not history:
            return
        known = (history.revision, len(history.damage))
        try:
            self._is_reading = not history.read(SECONDS_OF_A_SLICE)
        except (ProbeError, OSError) as error:
            history.damage = [str(error)]
        if self._is_reading:
            self._loop.call_later(0.001, self._read_history)
        if known != (history.revision, len(history.damage)) or not self._is_reading:
            self._on_update()

    def _on_change(self, path: Path | None) -> None:
        """From the watcher's threads."""
        shown = self.shown
        is_trace = bool(path and shown and shown.run.path in path.parents)
        if not is_trace and not self._may_matter(path):
            return
        # A run's first records say where its settings are.
        if not is_trace or (shown and not shown.run.header):
            self._wants_rescan = True
        if not self._is_scheduled and not self._loop.is_closed():
            self._is_scheduled = True
            delay = max(0.0, self._rested_at - time.monotonic())
            self._loop.call_soon_threadsafe(self._loop.call_later, delay, self._scheduled_update)

    def _may_matter(self, path: Path | None) -> bool:
        """A log that a program writes in the workspace does not."""
        if path is None or path in self._directories or layout.is_run_name(path.name):
            return True
        return path.suffix in (".py", ".toml") or path.is_dir()

    def _scheduled_update(self) -> None:
        self._is_scheduled, began = False, time.thread_time()
        try:
            self.update()
        finally:
            self._rested_at = time.monotonic() + min(LONGEST_REST, REST * (time.thread_time() - began))
