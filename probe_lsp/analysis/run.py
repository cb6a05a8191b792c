"""A stored run as every front end sees it, kept up to date while it grows."""

import math
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

lazy import psutil

from probe_lsp.analysis.comparing.stored import StoredComparison
from probe_lsp.analysis.report import Report, merge
from probe_lsp.analysis.silencing import as_the_project_wants
from probe_lsp.analysis.streams import processes_of, tail_of
from probe_lsp.errors import TraceError
from probe_lsp.settings import Settings, load_settings
from probe_lsp.source.folders import Folders
from probe_lsp.source.project import Project
from probe_lsp.trace import layout
from probe_lsp.trace.control import read_control
from probe_lsp.trace.marks import Launcher, Merged, read_mark
from probe_lsp.trace.reader import Tail, share_read
from probe_lsp.trace.records import GapKind, Header, Location, Step
from probe_lsp.trace.snapshots import Snapshots
from probe_lsp.trace.writer import SECONDS_BETWEEN_INDEXES

State = Literal["reading", "starting", "live", "paused", "ended", "died"]
FINISHED = ("ended", "died")
# For a process on another host, whose clock and file system may both lag.
SECONDS_OF_SILENCE_UNTIL_DEAD = 120
SECONDS_UNTIL_A_BAR = 0.4


class Run:
    def __init__(self, path: Path, seconds: float = math.inf) -> None:
        self.path = path
        self.tails: dict[Path, Tail] = {}
        self._snapshots = Snapshots()
        self._comparison = StoredComparison(path)
        self.refresh(seconds)

    def refresh(self, seconds: float = math.inf) -> bool:
        """Read what is new, and return whether there was any. Raises TraceError for a newer format.

        A process without an index is read for about so long, and the run is "reading" until the rest has followed.
        """
        known = self.tails
        # To list a large run takes longer than a slice.
        if not self.is_reading:
            self.tails = {process: known.get(process) or tail_of(process) for process in processes_of(self.path)}
        deadline = time.monotonic() + seconds
        changes = [self._comparison.refresh(), *(tail.refresh(deadline) for tail in self.tails.values())]
        if any(changes):
            self._store_indexes()
        return any(changes) or known.keys() != self.tails.keys()

    @property
    def is_reading(self) -> bool:
        return not all(tail.has_caught_up for tail in self.tails.values())

    def share_read(self) -> float:
        return share_read(tail.cursor for tail in self.tails.values())

    @property
    def header(self) -> Header | None:
        return next((tail.summary.header for tail in self.tails.values() if tail.summary.header), None)

    @property
    def last_step(self) -> Step | None:
        steps = filter(None, (tail.summary.last_step for tail in self.tails.values()))
        return max(steps, key=lambda step: step.number, default=None)

    @property
    def state(self) -> State:
        if self.is_reading:
            return "reading"
        unfinished = [tail for tail in self.tails.values() if not tail.summary.ended]
        if unfinished:
            if self._is_marked_dead() or not any(map(_is_alive, unfinished)):
                return "died"
            return "paused" if read_control(self.path).paused else "live"
        launcher = read_mark(self.path, Launcher)
        if launcher is None or launcher.host != socket.gethostname():
            return "ended" if self.tails else "starting"
        if not self.tails:
            return "starting" if is_running(launcher) else "ended"
        has_trained = any(
            tail.summary.header and tail.summary.header.pid == launcher.pid for tail in self.tails.values()
        )
        return "live" if not has_trained and is_running(launcher) else "ended"

    @property
    def written(self) -> float:
        return max(map(layout.last_written, self.tails), default=0.0)

    def _store_indexes(self) -> None:
        """So that the next reader is spared the history."""
        rebuilt = [tail for tail in self.tails.values() if not tail.is_indexed]
        if rebuilt and self.state in FINISHED:
            # A run that is read-only, or lies behind a link, is read all the same.
            with suppress(OSError, TraceError):
                layout.check_safe_to_annotate(self.path)
                for tail in rebuilt:
                    if not tail.process.is_symlink() and tail.process.stat().st_uid == os.geteuid():
                        tail.store_index()

    def _is_marked_dead(self) -> bool:
        """By the daemon of the host that it ran on, which knows long before any other could."""
        header = self.header
        mark = read_mark(self.path, Merged) if header and header.host != socket.gethostname() else None
        return mark is not None and mark.state == "died" and int(mark.written) == int(self.written)

    def gaps_of(self, kind: GapKind) -> list[str]:
        kinds = (tail.summary.gap_kinds for tail in self.tails.values())
        return list({gap: None for each in kinds for gap in each if each[gap] == kind})

    def settings(self) -> Settings:
        """Of the project that it ran in, else of the one that it lies in, else of the working directory."""
        ran_in = [self.header.directory] if self.header and os.path.isdir(self.header.directory) else []
        return load_settings(*ran_in, self.path, os.curdir)

    def snapshot_of(self, file: str) -> Sequence[str] | None:
        starts = ((process, tail.summary.segment_of(file)) for process, tail in self.tails.items())
        return self._snapshots.lines_of(file, ((process, n) for process, n in starts if n is not None))

    def report(
        self, project: Project | None = None, settings: Settings | None = None, compared: bool = False
    ) -> Report:
        """The run's own findings and, if `compared`, those of its last `probe compare`."""
        report = merge([tail.summary for tail in self.tails.values()])
        return self.shown(self._comparison.added_to(report) if compared else report, project, settings)

    def shown(self, report: Report, project: Project | None = None, settings: Settings | None = None) -> Report:
        """Without what the project silences today. By default that is the project around the dump directory."""
        if not report.findings:
            return report
        settings = settings or self.settings()
        files = project or Project(self.snapshot_of, Folders([self.path.absolute().parent.parent]), settings.paths)

        def lines_at(place: Location) -> Sequence[str]:
            spot = files.spot(place)
            if spot is None:
                return (self.snapshot_of(place.file) or [])[place.line - 1 : place.end_line]
            return spot.text.lines[spot.span.start.line : spot.span.end.line + 1]

        return report.showing(lambda finding: as_the_project_wants(finding, settings, lines_at))


def _is_alive(tail: Tail) -> bool:
    """A process rewrites its index every few seconds, even in the middle of a long step."""
    header, written = tail.summary.header, layout.last_written(tail.process)
    silence = time.time() - written
    if header is None or header.host != socket.gethostname():
        return silence < SECONDS_OF_SILENCE_UNTIL_DEAD
    # A container may share the host's name, and not its process ids.
    return silence < 2 * SECONDS_BETWEEN_INDEXES or is_running(header)


def is_running(header: Header | Launcher) -> bool:
    try:
        process = psutil.Process(header.pid)
        # A process's start is known only to the second.
        return process.create_time() < header.started + 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error, ValueError, OverflowError:
        return False
