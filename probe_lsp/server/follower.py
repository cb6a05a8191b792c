"""Keeping the shown run up to date: which one it is, and when to read it again."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from probe_lsp.analysis.history import History
from probe_lsp.analysis.report import Report, merge
from probe_lsp.analysis.run import Run
from probe_lsp.daemon.watcher import Watcher
from probe_lsp.errors import ProbeError
from probe_lsp.server.documents import Documents
from probe_lsp.server.dumps import EditorSettings, dump_directories, in_workspace, runs_in
from probe_lsp.server.shown import SECONDS_OF_REBUILDING, Shown
from probe_lsp.source.folders import Folders
from probe_lsp.trace import layout
from probe_lsp.trace.reader import share_read

SECONDS_BETWEEN_RESCANS = 3.0
# A long trace is read in slices, so that requests are answered meanwhile.
SECONDS_OF_A_SLICE = 0.005
# After an update the server rests this many times as long, which bounds its share of a core however busy the run.
REST = 4
LONGEST_REST = 1.0

log = logging.getLogger(__name__)


class Follower:
    """Lives on the event loop.

    `on_update` is called after every look, whether or not it found anything new, and `on_reading` after each slice of
    what has no bearing on the shown findings.
    """

    def __init__(self, documents: Documents, on_update: Callable[[], None], on_reading: Callable[[], None]) -> None:
        self.folders, self.documents = Folders([]), documents
        self._on_update, self._on_reading = on_update, on_reading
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
        self._wants_rescan = self._is_scheduled = self._will_read = self._is_history_behind = False
        self._rested_at = 0.0

    def close(self) -> None:
        self._watcher.close()

    def update(self, rescan: bool = False, is_edit: bool = False) -> None:
        """An edit leaves the run as it was, and to look at its files takes long if it has many ranks."""
        rescan, self._wants_rescan = rescan or self._wants_rescan, False
        try:
            if rescan:
                self.failure = None
                self._rescan()
            if self.shown:
                if rescan or not is_edit:
                    self.shown.refresh()
                self.shown.lay_over_text()
        except (ProbeError, OSError) as error:
            self.shown, self.failure = None, str(error)
        self._read_soon()
        self._on_update()

    def look_at(self, path: Path) -> tuple[Run | None, Report]:
        """Any of the runs. It is None if it cannot be read."""
        if self.shown and path == self.wanted:
            return self.shown.run, self.shown.report
        try:
            run, report = self.listed.pop(path, None) or (Run(path, SECONDS_OF_REBUILDING), None)
            is_final = report and report.ended and report.processes and not run.is_reading
            if report is None or (not is_final and run.refresh(SECONDS_OF_REBUILDING)):
                report = run.report(compared=True)
        except ProbeError, OSError:
            return None, merge([])
        self.listed[path] = run, report
        if run.is_reading:
            self._read_soon()
        return run, report

    def progress(self) -> tuple[str, float] | None:
        """What is being read of the shown run, and the share of it that is done."""
        shown = self.shown
        if shown and shown.run.is_reading:
            return "indexing the run", shown.run.share_read()
        if shown and shown.history and self._is_history_behind:
            return "reading statistics", share_read([shown.history.cursor])
        return None

    def _rescan(self) -> None:
        self._directories = dump_directories(self.folders, self.settings)
        self.runs = runs_in(self._directories)
        if self.pinned not in self.runs:
            self.pinned = None
        wanted = self.wanted = self.pinned or next(iter(self.runs), None)
        folders = dict.fromkeys([*self.folders.roots, *self._directories], False)
        self._watcher.watch(folders | ({wanted: True} if wanted else {}))
        if wanted != (self.shown and self.shown.run.path):
            self.shown = Shown(wanted, self.folders, self.documents) if wanted else None
            log.info("showing %r", str(wanted))
        if self.shown:
            mappings = self.settings.path_mappings.items()
            self.shown.look_around({old: str(in_workspace(new, self.folders)) for old, new in mappings})

    def _read_soon(self) -> None:
        if not self._will_read:
            self._will_read = True
            self._loop.call_later(0.001, self._read_on)

    def _read_on(self) -> None:
        """A slice of the shown run's index, or else of its history, or else of another run's index."""
        self._will_read, shown = False, self.shown
        if shown and shown.run.is_reading:
            self.update()
            return
        self._is_history_behind = bool(shown and shown.history and not self._read_history(shown.history))
        unindexed = [path for path, (run, _) in self.listed.items() if run.is_reading and path != self.wanted]
        if unindexed and not self._is_history_behind:
            self.look_at(min(unindexed))
        if unindexed or self._is_history_behind:
            self._read_soon()
        self._on_reading()

    def _read_history(self, history: History) -> bool:
        damage = list(history.damage)
        try:
            is_all = history.read(SECONDS_OF_A_SLICE)
        except (ProbeError, OSError) as error:
            history.damage, is_all = [str(error)], True
        if history.damage != damage:
            self._on_update()
        return is_all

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
