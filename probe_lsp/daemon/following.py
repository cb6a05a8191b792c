"""The runs of a dump directory as they come, grow and go."""

import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from probe_lsp.analysis.report import Report
from probe_lsp.analysis.run import FINISHED, Run
from probe_lsp.analysis.streams import cursor_of, runs_at
from probe_lsp.daemon.watcher import Watcher
from probe_lsp.errors import ProbeError
from probe_lsp.trace import layout
from probe_lsp.trace.reader import Cursor
from probe_lsp.trace.records import Finding, Step

SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_BETWEEN_RESCANS = 10.0
STEPS_REMEMBERED = 256
BYTES_OF_HISTORY = 1 << 18


class Followed:
    def __init__(self, path: Path, open_run: Callable[[Path], Run]) -> None:
        self.path, self._open_run = path, open_run
        self.run: Run | None = None
        self.report: Report | None = None
        self.state = ""
        self.problem = ""
        # The latest steps of one process.
        self.steps: deque[Step] = deque(maxlen=STEPS_REMEMBERED)
        self._cursor: Cursor | None = None
        self._told: set[str] = set()

    def refresh(self) -> None:
        try:
            self.run = run = self.run or self._open_run(self.path)
            # The state comes first, so that a run that has finished has all its findings.
            state = run.state
            if run.refresh() or self.report is None or self.problem:
                self.report, state = run.report(), run.state
                self._read_steps(run)
            self.state, self.problem = state, ""
        except FileNotFoundError:
            # It is being removed, or replaced file by file.
            self.run = self.report = None
        except (OSError, ProbeError) as error:
            self.state, self.problem = "unreadable", str(error)

    def new_findings(self) -> Iterator[Finding]:
        for finding in self.report.findings if self.report else ():
            if finding.id not in self._told:
                self._told.add(finding.id)
                yield finding

    def rate(self) -> float | None:
        """Steps a second, of late."""
        recent = [step for step in self.steps if step.time > self.steps[-1].time - 30]
        recent = recent if len(recent) > 1 else list(self.steps)[-2:]
        seconds = recent[-1].time - recent[0].time if recent else 0
        return (len(recent) - 1) / seconds if seconds > 0 else None

    def _read_steps(self, run: Run) -> None:
        process = next(iter(run.tails), None)
        if process and (self._cursor is None or self._cursor.process != process):
            segment = max(layout.segment_numbers(process), default=0)
            stamp = layout.stamp_of(layout.segment_path(process, segment))
            self._cursor = cursor_of(process, segment, max(0, (stamp.size if stamp else 0) - BYTES_OF_HISTORY), (Step,))
            self.steps.clear()
        self.steps.extend(replace(each, gradient_norms=[]) for each in self._cursor or () if isinstance(each, Step))


def follow(directory: Path, open_run: Callable[[Path], Run] = Run) -> Generator[list[Followed]]:
    """Without end, twice a second: the runs in a dump directory, oldest first, or the one run that it is."""
    changes: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
    watcher = Watcher(changes.put, SECONDS_BETWEEN_RESCANS)
    followed: dict[Path, Followed] = {}
    try:
        while True:
            watcher.watch({directory: True})
            changed = {changes.get() for _ in range(changes.qsize())}
            touched = {folder for path in changed if path for folder in (path, *path.parents[:3])}
            paths = []
            with suppress(OSError):
                paths = runs_at(directory)
            for path in paths:
                each = followed.get(path) or followed.setdefault(path, Followed(path, open_run))
                if each.state not in FINISHED or each.report is None or path in touched or None in changed:
                    each.refresh()
            # One that has gone is remembered, so that its findings are not new if it comes back.
            for path in followed.keys() - paths:
                followed[path].run = followed[path].report = None
            yield [followed[path] for path in paths]
            time.sleep(SECONDS_BETWEEN_LOOKS)
    finally:
        watcher.close()
