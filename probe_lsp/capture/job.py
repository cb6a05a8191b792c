"""The ranks of one torch.distributed job: the run that they share, and which of them speaks for all."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from probe_lsp.capture.waiting import within
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.options import Options
from probe_lsp.trace import layout, marks
from probe_lsp.trace.reader import Tail
from probe_lsp.trace.summary import Summary

SECONDS_FOR_THE_STORE = 10.0
# For what is better done before training goes on, but can as well be done later.
SECONDS_OF_GRACE = 0.25
SECONDS_FOR_A_WORD = 1.0
SECONDS_FOR_THE_LAST_RANK = 5.0
MOST_TRIES_FOR_THE_RUN = 50
MOST_TRIES_TO_TIDY = 10

# The store outlives a session, so what an earlier one in this process agreed on must not be taken again.
_joined: set[str] = set()
_is_child_of_a_rank = False


def is_distributed() -> bool:
    return _has_process_group() and not _is_child_of_a_rank


class Job:
    def __init__(self, options: Options) -> None:
        self.run = self._own_run = Path(options.run)
        self._tries_to_tidy = 0
        # Where the ranks leave word for each other; None for a process that is on its own.
        self.folder: Path | None = None
        # `probe run` has told nobody the run's name, as `start` has.
        self._is_name_known = not options.leader_pid
        self._has_asked = False
        # While the trace cannot be written, nor can word for other ranks.
        self.is_cut_off = False

    def within[T](self, seconds: float, action: Callable[[], T]) -> T | None:
        """For the training thread's work in the dump directory. None if it fails, is late or has no chance."""
        return None if self.is_cut_off else within(seconds, action, lambda: self.is_cut_off)

    def join(self, has_written: bool = False) -> None:
        """Take the run that the job's first rank proposed. A trace that is already begun stays where it is."""
        if self._has_asked or not is_distributed():
            return
        self._has_asked = True
        agreed = within(SECONDS_FOR_THE_STORE, lambda: _agree(f"{self.run.name} {os.urandom(4).hex()}"))
        name, _, token = (agreed or "").partition(" ")
        if not (name == self.run.name or layout.is_run_name(name)) or not re.fullmatch("[0-9a-f]{8}", token):
            return
        shared = self.run.with_name(name)
        if shared != self.run and not has_written:
            self.run, self._tries_to_tidy = shared, MOST_TRIES_TO_TIDY
        self.folder = shared / f"job-{token}"

    def tidy(self) -> None:
        """Remove the run that this rank would have had. On a disk that was stalled, that may only now be made."""
        if self._tries_to_tidy:
            self._tries_to_tidy -= 1
            with suppress(OSError):
                self._give_up(self._own_run)
                self._tries_to_tidy = 0

    def _give_up(self, run: Path) -> None:
        # Through a descriptor, since another rank of this host may be putting the link in its place.
        descriptor = os.open(run, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            names = os.listdir(descriptor)
            if {".gitignore", *marks.FILES.values()}.issuperset(names):
                for name in names:
                    with suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        run.rmdir()
        if self._is_name_known:
            run.symlink_to(self.run.name)

    def make_folder(self) -> None:
        """The run's own folder is made by the writer, and perhaps on another host: it may be a moment late."""
        assert self.folder
        for _ in range(MOST_TRIES_FOR_THE_RUN):
            if self.is_cut_off or self.folder.parent.is_dir():
                break
            time.sleep(0.02)
        self.folder.mkdir(exist_ok=True)

    def is_first_to_mark(self, finding: str) -> bool:
        assert self.folder
        self.make_folder()
        try:
            (self.folder / f"said-{finding}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def is_first_to_ask(self, key: str) -> bool:
        """Without the disk, through the process group's store. In doubt, every rank is."""
        if not self.folder or not is_distributed():
            return True
        name = f"probe/{self.folder.name}/{key}"
        return within(SECONDS_FOR_A_WORD, lambda: internals.default_store().add(name, 1)) in (1, None)

    def to_sum_up(self, own: Summary) -> list[Summary]:
        """All ranks' summaries for the lowest rank that this host can see, and none for the others."""
        if not self.folder or not own.header:
            return [own]
        rank = own.header.rank
        found = self.within(2 * SECONDS_FOR_THE_LAST_RANK, lambda: self._summaries_if_lowest(rank))
        return [own] if found is None else found

    def _summaries_if_lowest(self, rank: int) -> list[Summary] | None:
        processes = layout.processes(self.run)
        ranks = [int(found[1]) for each in processes if (found := re.match(r"rank(\d+)-", each.name))]
        if rank not in ranks:
            return None
        if rank > min(ranks):
            return []
        tails, deadline = list(map(Tail, processes)), time.monotonic() + SECONDS_FOR_THE_LAST_RANK
        while True:
            for tail in tails:
                tail.refresh()
            if all(tail.summary.ended for tail in tails) or time.monotonic() > deadline:
                return [tail.summary for tail in tails]
            time.sleep(0.05)


def _agree(proposal: str) -> str:
    """One request to the store that only this job's ranks share. It is no collective, and waits for no rank."""
    store, key = internals.default_store(), f"probe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    agreed: str = store.compare_set(key, "", proposal).decode()
    if agreed in _joined:
        agreed = store.compare_set(key, agreed, proposal).decode()
    _joined.add(agreed)
    return agreed


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _note_fork() -> None:
    """A rank's forked child has its parent's connection to the store, and must leave it alone."""
    global _is_child_of_a_rank
    _is_child_of_a_rank = _has_process_group()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
