"""The background thread: it reduces and stores records, then prints new findings. Training never waits for it long."""

import os
import platform
import shlex
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from msgspec.structs import replace

from probe_lsp import __version__
from probe_lsp.analysis.reducer import Reducer
from probe_lsp.analysis.report import merge
from probe_lsp.analysis.silencing import LinesAt, as_the_project_wants
from probe_lsp.analysis.text import Printer, printable, wants_colour
from probe_lsp.capture.job import Job
from probe_lsp.capture.storage import Storage, Task
from probe_lsp.capture.waiting import wait_for
from probe_lsp.options import Options, parse_size
from probe_lsp.settings import Settings
from probe_lsp.trace.framing import storable
from probe_lsp.trace.records import (
    Deep,
    End,
    Finding,
    Gap,
    Header,
    Omitted,
    Perturbed,
    Record,
    Repeat,
    Step,
    omission_of,
)
from probe_lsp.trace.summary import Summary

SECONDS_BETWEEN_WRITES = 0.5
MOST_QUEUED_RECORDS = 20_000
MOST_QUEUED_BYTES = 16 << 20
# The disk is given up sooner. This is for a long analysis, or a stderr that takes nothing more.
LONGEST_WAIT_SECONDS = 15.0


class _WithTensors(NamedTuple):
    finding: Finding
    serialise: Callable[[], bytes]


class _Errand(NamedTuple):
    task: Task
    size: int


def say(text: str) -> None:
    """Print to stderr, which the program may have closed."""
    with suppress(Exception):
        stream = sys.stderr
        if id(stream) != id(sys.__stderr__):
            stream.write(text + "\n")
            stream.flush()
            return
        # Text that a full disk left in Python's own buffer would turn the program's exit status into 120.
        with open(stream.fileno(), "w", encoding=stream.encoding, errors=stream.errors, closefd=False) as own:
            own.write(text + "\n")


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


class Recorder:
    """Nothing is written, and no thread runs, before `start`: launchers and data loaders leave no trace."""

    def __init__(self, options: Options, settings: Settings, lines_at: LinesAt, poll: Callable[[], None]) -> None:
        self._options, self._settings, self._lines_at = options, settings, lines_at
        # Called in the background after each write: the first for the dump directory, the others even if that stalls.
        self._poll = poll
        self.polls: list[Callable[[], None]] = []
        # Called on the training thread.
        self.listener: Callable[[Record], None] | None = None
        self.job = Job(options)
        self._directory = os.getcwd()
        self._queue: deque[Record | _WithTensors | threading.Event | _Errand] = deque()
        self._queued_bytes = 0
        self._dropped = Omitted()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_behind = False
        self._reducer = Reducer(settings.thresholds)
        self._summary = Summary()
        self._show_ranks = False

    def define(self, record: Record) -> None:
        """Queue a record that others refer to."""
        self._queue.append(record)
        if self.listener:
            self.listener(record)

    def add(self, record: Record) -> None:
        self.start()
        if len(self._queue) > MOST_QUEUED_RECORDS or self._queued_bytes > MOST_QUEUED_BYTES:
            self._is_behind = True
            if isinstance(record, Step | Deep | Perturbed | Repeat):
                self._dropped = omission_of([self._dropped, record])
                return
        if isinstance(record, Deep):
            self._queued_bytes += 4 * len(record.values.data)
        self.define(record)

    def in_background(self, task: Task, size: int) -> None:
        """Work on the disk that writes so many bytes. If it raises, the user is told."""
        self.start()
        self._queue.append(_Errand(task, size))

    def has_room(self) -> bool:
        return self._queued_bytes <= MOST_QUEUED_BYTES

    def as_shown(self, finding: Finding) -> Finding | None:
        """Every finding is stored as it was made; the project may silence it, or give it another severity."""
        return as_the_project_wants(finding, self._settings, self._lines_at)

    def publish(self, finding: Finding, serialise_tensors: Callable[[], bytes] | None) -> None:
        """Store and print a finding before going on, since the program may be about to crash."""
        self.start()
        self._queue.append(_WithTensors(finding, serialise_tensors) if serialise_tensors else finding)
        self.drain()

    def close(self, goes_on: bool = False) -> None:
        """If training `goes_on`, the other ranks may be waiting for this one, so it does not wait for them."""
        if self._thread is None:
            return
        if self._dropped != Omitted():
            self._queue += (self._dropped, Gap("some steps were checked, but came too fast to be analysed and stored"))
        self._queue.append(End(time.time()))
        self._is_behind = False
        self.drain()
        if self._is_behind:
            return
        self._thread.join()
        if summaries := [self._summary] if goes_on else self.job.to_sum_up(self._summary):
            self._sum_up(summaries)

    def start(self) -> None:
        if self._thread:
            return
        self.job.join()
        rank, world_size = rank_and_world_size()
        self._show_ranks = world_size > 1
        versions = {"probe": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
        # The arguments stay out of the trace: they may hold tokens.
        program = sys.argv[0] if sys.argv else ""
        host, program, directory = map(storable, (socket.gethostname(), program, self._directory))
        header = Header(
            rank, world_size, os.getpid(), host, time.time(), program, directory, versions, self._options.deep
        )
        self._queue.appendleft(header)
        total_size = parse_size(self._settings.max_total_size)
        storage = Storage(self._options, total_size, self.job, header, lambda line: say(printable(f"probe: {line}")))
        self._summary = storage.summary
        self._thread = threading.Thread(target=self._serve, args=(storage,), name="probe-writer", daemon=True)
        self._thread.start()

    def drain(self) -> bool:
        """Wait a while for all that is queued to be stored and printed, and return whether it was."""
        if self._thread is None or not self._thread.is_alive():
            return False
        done = threading.Event()
        self._queue.append(done)
        self._wake.set()
        self._is_behind = self._is_behind or not wait_for(done, LONGEST_WAIT_SECONDS)
        return not self._is_behind and not self.job.is_cut_off

    def _serve(self, storage: Storage) -> None:
        while True:
            next_write = time.monotonic() + SECONDS_BETWEEN_WRITES
            self._wake.clear()
            waiting = self._store_and_print(storage)
            is_over = self._summary.ended and bool(waiting) and not self._queue
            if is_over:
                storage.close()
            self._is_behind = False
            for event in waiting:
                event.set()
            if is_over:
                return
            storage.attempt(self._poll)
            for poll in self.polls:
                poll()
            self._wake.wait(next_write - time.monotonic())

    def _store_and_print(self, storage: Storage) -> list[threading.Event]:
        """Return the events of those who wait for that."""
        records: list[Record] = []
        waiting: list[threading.Event] = []
        self._queued_bytes = 0
        for _ in range(len(self._queue)):
            match item := self._queue.popleft():
                case threading.Event():
                    waiting.append(item)
                case _Errand():
                    storage.add_task(*item)
                case _WithTensors(finding, serialise):
                    tensors = storage.store_tensors(f"{finding.id}.safetensors", serialise)
                    records += self._reduce(replace(finding, tensors=tensors))
                case _:
                    records += self._reduce(item)
        storage.store(records)
        for record in records:
            if isinstance(record, Finding) and self._is_first_to_say(record.id, storage):
                self._print(record)
        return waiting

    def _is_first_to_say(self, finding: str, storage: Storage) -> bool:
        """A fault that is born on many ranks is printed by one."""
        is_first = storage.attempt(lambda: self.job.is_first_to_mark(finding)) if self.job.folder else True
        return self.job.is_first_to_ask(finding) if is_first is None else is_first

    def _reduce(self, record: Record) -> list[Record]:
        try:
            return list(self._reducer.feed(record))
        except Exception as error:
            return [record, Gap(f"a deep step could not be analysed: {printable(repr(error))}")]

    def _printer(self) -> Printer:
        with suppress(Exception):
            return Printer(self._directory, wants_colour(sys.stderr), self._show_ranks)
        return Printer(self._directory, False, self._show_ranks)

    def _print(self, finding: Finding) -> None:
        shown = self.as_shown(finding)
        if shown and shown.severity != "info":
            say(f"\n{self._printer().finding(shown)}\n")

    def _sum_up(self, summaries: list[Summary]) -> None:
        report, printer = merge(summaries).showing(self.as_shown), self._printer()
        header = summaries[0].header
        rank = f" rank {header.rank}" if self._show_ranks and header and len(summaries) == 1 else ""
        lines = [f"probe{rank}: {printer.totals(report)}", *(f"  {printer.headline(each)}" for each in report.findings)]
        if report.findings and not self.job.is_cut_off:
            lines.append(f"  details: probe report {printable(_shell_word(str(self.job.run), self._directory))}")
        say("\n".join(lines))


def _shell_word(path: str, directory: str) -> str:
    return shlex.quote(path.removeprefix(directory + os.sep))
