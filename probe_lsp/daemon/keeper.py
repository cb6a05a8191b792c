"""Looking after one dump directory: its runs' indexes, and its size."""

import dataclasses
import errno
import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from probe_lsp.analysis.run import FINISHED, Run
from probe_lsp.daemon import retention
from probe_lsp.daemon.drafts import remove_abandoned_drafts
from probe_lsp.daemon.indexes import merged, rebuild_index
from probe_lsp.errors import ProbeError, TraceError
from probe_lsp.trace import layout
from probe_lsp.trace.marks import Merged, read_mark, write_mark

# Finished runs are looked at in turn, at a pace that costs the same however many there are.
FINISHED_FILES_A_SECOND = 2
TURNS_OF_HEADROOM = 3
FILL_AFTER_MAKING_ROOM = 0.9
LONGEST_TURN_SECONDS = 1.0
# On a disk that is full or read-only, and may come back.
UNWRITABLE = "unwritable"
_REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclasses.dataclass
class _Kept:
    # None once it has finished, so that old runs take no memory.
    run: Run | None = None
    state: str = "new"
    size: int = 0
    file_count: int = 0
    weighed_at: float = 0.0
    spent_measures: set[retention.Measure] = dataclasses.field(default_factory=set)
    thinned: set[layout.Stamp] = dataclasses.field(default_factory=set)

    def weigh(self, path: Path) -> bool:
        """Return whether it has changed."""
        files, before = retention.files_of(path), (self.size, self.file_count)
        self.size, self.file_count, self.weighed_at = sum(each.st_size for each in files), len(files), time.monotonic()
        return before != (self.size, self.file_count)


class Keeper:
    """It keeps to the runs that are this user's own folders, and so to the dump directory."""

    def __init__(self, directory: Path, complain: Callable[[str], None]) -> None:
        self.directory, self._complain = directory, complain
        self._kept: dict[Path, _Kept] = {}
        self._listed_at: int | None = None
        self._next_look_back = 0.0
        self._is_making_room = False

    @property
    def size(self) -> int:
        return sum(kept.size for kept in self._kept.values())

    def states(self) -> dict[str, int]:
        return dict(Counter(kept.state for kept in self._kept.values()))

    def tend(self, limit: int) -> None:
        self._list_runs()
        self._look_back()
        growth = 0
        for path, kept in self._kept.items():
            if kept.run or kept.state == "new":
                with self._trying(path, kept):
                    growth += self._follow(path, kept)
        # Room is made ahead of the live runs, which go on writing meanwhile.
        limit -= min(TURNS_OF_HEADROOM * growth, limit // 2)
        if self.size > limit or self._is_making_room:
            self._is_making_room = self._make_room(int(limit * FILL_AFTER_MAKING_ROOM))

    def _list_runs(self) -> None:
        changed_at = self.directory.stat().st_mtime_ns if _is_own_folder(self.directory, anyones=True) else None
        # A file system's clock is coarse, so a recent time may hide a later change.
        if changed_at != self._listed_at or (changed_at and time.time_ns() - changed_at < 3e9):
            paths = filter(_is_own_folder, layout.runs(self.directory)) if changed_at else ()
            self._kept, self._listed_at = {path: self._kept.get(path) or _Kept() for path in paths}, changed_at

    def _look_back(self) -> None:
        """A finished run may grow again, as when rsync fills it."""
        if time.monotonic() < self._next_look_back:
            return
        finished = [(kept.weighed_at, path) for path, kept in self._kept.items() if not kept.run]
        # The newest has every turn, since it is the likeliest to change.
        for _, path in {min(finished), finished[-1]} if finished else ():
            kept = self._kept[path]
            if _is_own_folder(path):
                remove_abandoned_drafts(path)
            if kept.weigh(path) or kept.state == UNWRITABLE:
                self._kept[path] = _Kept()
            # A process that might still have appended may be gone for sure by now.
            kept.spent_measures.clear()
            self._next_look_back = time.monotonic() + min(kept.file_count / FINISHED_FILES_A_SECOND, 30)

    def _follow(self, path: Path, kept: _Kept) -> int:
        """Return by how many bytes it has grown."""
        kept.run = run = kept.run or Run(path)
        has_changed, state = run.refresh(), run.state
        if state in FINISHED and run.refresh():
            has_changed, state = True, run.state
        if state in FINISHED:
            for tail in retention.own_tails(run):
                rebuild_index(tail.process)
            kept.run = None
        if (has_changed or state != kept.state) and (index := merged(run, state)) != read_mark(path, Merged):
            write_mark(path, index)
        before, was_going = kept.size, kept.state == state
        if has_changed or not was_going:
            kept.weigh(path)
        kept.state = state
        return max(0, kept.size - before) * was_going

    def _make_room(self, goal: int) -> bool:
        """Return whether there is more to do, which waits so that new processes are not kept waiting."""
        deadline, excess = time.monotonic() + LONGEST_TURN_SECONDS, self.size - goal
        for measure, path, kept in self._measures():
            if excess <= 0:
                break
            if not _is_own_folder(path):
                continue
            with self._trying(path, kept):
                run = kept.run or Run(path)
                if kept.run is None and run.state not in FINISHED:
                    self._kept[path] = _Kept()
                    return True
                for freed in measure(run, kept.thinned):
                    excess, kept.size = excess - freed, kept.size - freed
                    if excess <= 0 or (freed and time.monotonic() > deadline):
                        return excess > 0
                if kept.run is None:
                    kept.spent_measures.add(measure)
                    kept.thinned.clear()
                    kept.weigh(path)
        return False

    def _measures(self) -> Iterator[tuple[retention.Measure, Path, _Kept]]:
        runs = list(self._kept.items())
        finished = [(path, kept) for path, kept in runs if kept.state in FINISHED]
        live = [(path, kept) for path, kept in runs if kept.run]
        for measure, chosen in (
            (retention.drop_routine_statistics, finished + live),
            # The newest run is the one that `probe report` means.
            (retention.remove_if_without_findings, [each for each in finished if each[0] != runs[-1][0]]),
            (retention.drop_evidence, finished),
        ):
            yield from ((measure, path, kept) for path, kept in chosen if measure not in kept.spent_measures)

    @contextmanager
    def _trying(self, path: Path, kept: _Kept) -> Iterator[None]:
        try:
            yield
        except (OSError, TraceError) as error:
            is_refused = isinstance(error, OSError) and error.errno in _REFUSALS
            kept.run, kept.state = None, UNWRITABLE if is_refused else "unreadable"
            kept.weigh(path)
            if path.exists():
                self._complain(f"run {path.name}: {problem_of(error)}")


def problem_of(error: Exception) -> str:
    """A refusal is told without the name of its draft, which is new each time."""
    if isinstance(error, OSError) and error.errno in _REFUSALS:
        return f"cannot write ({error.strerror})"
    return str(error) if isinstance(error, ProbeError | OSError) else repr(error)


def _is_own_folder(path: Path, anyones: bool = False) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and (anyones or status.st_uid == os.geteuid())
