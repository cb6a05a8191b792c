"""The background thread: it reduces and writes records, then prints new findings. Training never waits for it long."""

from __future__ import annotations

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
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from probe_lsp import __version__
from probe_lsp.analysis.reducer import Reducer
from probe_lsp.analysis.report import merge
from probe_lsp.analysis.silencing import LinesAt, as_the_project_wants
from probe_lsp.analysis.text import Printer, printable, wants_colour
from probe_lsp.capture.job import Job
from probe_lsp.errors import TraceError
from probe_lsp.options import Options, parse_size
from probe_lsp.settings import Settings
from probe_lsp.trace import layout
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
from probe_lsp.trace.writer import TraceWriter

SECONDS_BETWEEN_WRITES = 0.5
MOST_QUEUED_RECORDS = 20_000
MOST_QUEUED_BYTES = 16 << 20
LONGEST_WAIT_SECONDS = 3.0
OPEN_SEGMENTS_IN_THE_TOTAL = 4

Task = Callable[[TraceWriter | None], None]


class _WithTensors(NamedTuple):
    finding: Finding
    serialise: Callable[[], bytes]


def say(text: str) -> None:
    """Print to stderr, which the program may have closed."""
    with suppress(Exception):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


class Recorder:
    """Nothing is written, and no thread runs, before `start`: launchers and data loaders leave no trace."""

    def __init__(self, options: Options, settings: Settings, lines_at: LinesAt, poll: Callable[[], None]) -> None:
        self._options, self._settings, self._lines_at = options, settings, lines_at
        # Called in the background after each write.
        self.polls = [poll]
        # Called on the training thread.
        self.listener: Callable[[Record], None] | None = None
        self.job = Job(options)
        self._directory = os.getcwd()
        self._queue: deque[Record | _WithTensors | threading.Event | Task] = deque()
        self._queued_bytes = 0
        self._dropped = Omitted()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._stalled = False
        self._reducer = Reducer(settings.thresholds)
        self._summary = Summary()
        self._writer: TraceWriter | None = None
        self._printed: set[str] = set()
        self._show_ranks = False

    def define(self, record: Record) -> None:
        """Queue a record that others refer to."""
        self._queue.append(record)
        if self.listener:
            self.listener(record)

    def add(self, record: Record) -> None:
        self.start()
        if len(self._queue) > MOST_QUEUED_RECORDS or self._queued_bytes > MOST_QUEUED_BYTES:
            self._stalled = True
            if isinstance(record, Step | Deep | Perturbed | Repeat):
                self._dropped = omission_of([self._dropped, record])
                return
        if isinstance(record, Deep):
            self._queued_bytes += 4 * len(record.values.data)
        self.define(record)

    def in_background(self, task: Task) -> None:
        """The task must not raise. It gets None if the trace cannot be written."""
        self.start()
        self._queue.append(task)

    def has_room(self) -> bool:
        return self._queued_bytes <= MOST_QUEUED_BYTES

    def as_shown(self, finding: Finding) -> Finding | None:
        """Every finding is stored as it was made; the project may silence it, or give it another severity."""
        return as_the_project_wants(finding, self._settings, self._lines_at)

    def publish(self, finding: Finding, serialise_tensors: Callable[[], bytes] | None) -> None:
        """Store and print a finding before going on, since the program may be about to crash."""
        self.start()
        self._queue.append(_WithTensors(finding, serialise_tensors) if serialise_tensors else finding)
        if not self.drain():
            self._print(finding)

    def close(self, goes_on: bool = False) -> None:
        """If training `goes_on`, the other ranks may be waiting for this one, so it does not wait for them."""
        if self._thread is None:
            return
        if self._dropped != Omitted():
            self._queue += (self._dropped, Gap("some steps were checked but not stored, because the disk was too slow"))
        self._queue.append(End(time.time()))
        self._stalled = False
        if not self.drain():
            say(f"probe: gave up waiting for {printable(str(self.job.run))}; the trace is incomplete")
            return
        self._thread.join()
        if summaries := self.job.to_sum_up(self._summary) if self._writer and not goes_on else [self._summary]:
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
        self._thread = threading.Thread(target=self._serve, args=(header,), name="probe-writer", daemon=True)
        self._thread.start()

    def drain(self) -> bool:
        """Wait a while for all that is queued to be stored, and return whether it was."""
        done = threading.Event()
        self._queue.append(done)
        self._wake.set()
        self._stalled = not done.wait(0 if self._stalled else LONGEST_WAIT_SECONDS)
        return not self._stalled

    def _serve(self, header: Header) -> None:
        run = self.job.run
        self._try_to_write(lambda: self._open(run, header))
        while True:
            self._wake.clear()
            records: list[Record] = []
            waiting: list[threading.Event] = []
            self._queued_bytes = 0
            for _ in range(len(self._queue)):
                item = self._queue.popleft()
                if isinstance(item, threading.Event):
                    waiting.append(item)
                elif callable(item):
                    item(self._writer)
                else:
                    records += self._reduce(self._store_tensors(item) if isinstance(item, _WithTensors) else item)
            self._store_and_print(records)
            self._stalled = False
            for event in waiting:
                event.set()
            if self._summary.ended and waiting and not self._queue:
                return
            for poll in self.polls:
                poll()
            self._wake.wait(SECONDS_BETWEEN_WRITES)

    def _open(self, run: Path, header: Header) -> None:
        if not run.is_dir():
            layout.create_run(run, self._options.share)
        # The daemon cannot thin the segments that are being written, so those of all ranks must fit in its limit.
        largest = parse_size(self._settings.max_total_size) // (OPEN_SEGMENTS_IN_THE_TOTAL * header.world_size or 1)
        process = layout.process_path(run, header.rank, header.pid)
        self._writer = TraceWriter(process, self._options.max_size, largest)

    def _reduce(self, record: Record) -> list[Record]:
        try:
            return list(self._reducer.feed(record))
        except Exception as error:
            return [record, Gap(f"a deep step could not be analysed: {printable(repr(error))}")]

    def _store_tensors(self, item: _WithTensors) -> Finding:
        name = f"{item.finding.id}.safetensors"
        with suppress(Exception):
            if self._writer and self._writer.store_tensors(name, item.serialise()):
                return replace(item.finding, tensors=f"{self._writer.process.name}/{name}")
        return item.finding

    def _store_and_print(self, records: list[Record]) -> None:
        for record in records:
            self._summary.add(record)
        if writer := self._writer:
            self._try_to_write(lambda: writer.append(records))
            if self._summary.ended and self._writer:
                self._try_to_write(writer.close)
        for record in records:
            if isinstance(record, Finding) and self.job.is_first_to_say(record.id):
                self._print(record)

    def _try_to_write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            self._writer = None
            cause = error.__cause__ if isinstance(error, TraceError) else error
            reason = getattr(cause, "strerror", None) or repr(cause)
            say(printable(f"probe: cannot write to {self.job.run} ({reason}); findings will only be printed"))

    def _printer(self) -> Printer:
        with suppress(Exception):
            return Printer(self._directory, wants_colour(sys.stderr), self._show_ranks)
        return Printer(self._directory, False, self._show_ranks)

    def _print(self, finding: Finding) -> None:
        shown = self.as_shown(finding)
        if shown and shown.severity != "info" and finding.id not in self._printed:
            self._printed.add(finding.id)
            say(f"\n{self._printer().finding(shown)}\n")

    def _sum_up(self, summaries: list[Summary]) -> None:
        report, printer = merge(summaries).showing(self.as_shown), self._printer()
        header = summaries[0].header
        rank = f" rank {header.rank}" if self._show_ranks and header and len(summaries) == 1 else ""
        lines = [f"probe{rank}: {printer.totals(report)}", *(f"  {printer.headline(each)}" for each in report.findings)]
        if report.findings and self._writer:
            lines.append(f"  details: probe report {printable(_shell_word(str(self.job.run), self._directory))}")
        say("\n".join(lines))


def _shell_word(path: str, directory: str) -> str:
    return shlex.quote(path.removeprefix(directory + os.sep))
