"""Getting a process's records onto a disk that may fill up, refuse, stall or lose them, and may come back."""

import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache

from probe_lsp.capture.disk import Disk
from probe_lsp.capture.job import Job
from probe_lsp.errors import TraceError
from probe_lsp.options import Options
from probe_lsp.trace import layout
from probe_lsp.trace.backlog import Backlog
from probe_lsp.trace.framing import frame
from probe_lsp.trace.masking import Mask
from probe_lsp.trace.records import Deep, End, Finding, Gap, Header, Record, Repeat, Step
from probe_lsp.trace.writer import TraceWriter

OPEN_SEGMENTS_IN_THE_TOTAL = 4

# It gets None if the trace cannot be written.
Task = Callable[[TraceWriter | None], None]


class Storage:
    """For the recorder's thread, which it holds up for a few seconds at most. It raises nothing."""

    def __init__(self, options: Options, total_size: int, job: Job, header: Header, say: Callable[[str], None]) -> None:
        self._options, self._job, self._header, self._say = options, job, header, say
        # The daemon cannot thin the segments that are being written, so those of all ranks must fit in its limit.
        self._largest_segment = total_size // (OPEN_SEGMENTS_IN_THE_TOTAL * header.world_size or 1)
        self._disk = Disk()
        self._backlog = Backlog()
        self.summary = self._backlog.summary
        # Handed over to the disk's thread, which takes them as far as it gets.
        self._outgoing: deque[Record] = deque()
        self._writer: TraceWriter | None = None
        self._tasks: deque[tuple[Task, int]] = deque()
        self._said: set[str] = set()

    def store(self, records: list[Record]) -> None:
        """What cannot be written now is tried again with the next call."""
        try:
            self._backlog.add(_fit_to_store(records))
            self._catch_up(is_urgent=any(isinstance(record, Finding | End) for record in records))
        except Exception as error:
            self._complain(error)
            self._job.is_cut_off = True
        else:
            self._job.is_cut_off = False
        self._do_tasks()

    def add_task(self, task: Task, size: int) -> None:
        """It is done after the next records, however long a stall lasts."""
        self._tasks.append((task, size))

    def store_tensors(self, name: str, serialise: Callable[[], bytes]) -> str | None:
        """Return where they are in the run."""
        # That finds out whether the trace is still there.
        self.store([])
        if self._job.is_cut_off:
            return None
        with suppress(Exception):
            content = serialise()
            if self._disk.do(lambda: self._opened().store_tensors(name, content), len(content)) and self._writer:
                return f"{self._writer.process.name}/{name}"
        return None

    def attempt[T](self, action: Callable[[], T]) -> T | None:
        """Any other work in the dump directory."""
        with suppress(Exception):
            return self._disk.do(action)
        return None

    def close(self) -> None:
        self._outgoing += self._backlog.take()
        self.attempt(self._finish)
        self._disk.close(if_it_comes_back=self._finish)

    def _catch_up(self, is_urgent: bool) -> None:
        try:
            self._send()
        except FileNotFoundError:
            if self._writer is None:
                raise
            self.attempt(self._writer.close)
            self._writer = None
            self._outgoing.clear()
            self._backlog.begin_again()
            self._say_once("deleted", f"{self._job.run} was deleted; it is made again, with the findings so far")
            # Otherwise `rm -r` gets a moment to finish.
            if is_urgent:
                self._send()

    def _send(self) -> None:
        if self._outgoing:
            self._disk.do(self._write)
        self._outgoing += self._backlog.take()
        self._disk.do(self._write)

    def _write(self) -> None:
        self._opened().append(_taken_from(self._outgoing))
        self._job.tidy()

    def _finish(self) -> None:
        with closing(self._opened()):
            self._write()

    def _opened(self) -> TraceWriter:
        if self._writer is None:
            run = self._job.run
            if not (run / ".gitignore").exists():
                layout.create_run(run, self._options.share)
            process = layout.process_path(run, self._header.rank, self._header.pid)
            self._writer = TraceWriter(process, self._options.max_size, self._largest_segment)
        return self._writer

    def _do_tasks(self) -> None:
        while self._tasks:
            try:
                self._disk.do(self._do_next_task, self._tasks[0][1])
            except FileNotFoundError:
                # The next records will show the deletion.
                continue
            except Exception as error:
                self._complain(error)
                if isinstance(error, TimeoutError):
                    self._job.is_cut_off = True
                    return

    def _do_next_task(self) -> None:
        self._tasks.popleft()[0](self._writer)

    def _complain(self, error: Exception) -> None:
        if not self._job.is_cut_off:
            reason = reason_of(error)
            self._say_once(reason, f"cannot write to {self._job.run} ({reason}); findings are still printed")

    def _say_once(self, cause: str, line: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            if self._job.is_first_to_ask(f"{socket.gethostname()} {cause}"):
                self._say(line)


def reason_of(error: BaseException) -> str:
    if isinstance(error, TraceError):
        return reason_of(error.__cause__) if error.__cause__ else str(error)
    return getattr(error, "strerror", None) or repr(error)


def _fit_to_store(records: list[Record]) -> list[Record]:
    """Without secrets. One whose text msgpack cannot hold costs only itself."""
    mask = cache(Mask)

    def fit(record: Record) -> Record:
        try:
            frame(record)
            return mask().over(record)
        except Exception as error:
            return Gap(f"a {type(record).__name__.lower()} record could not be stored ({type(error).__name__})")

    return [each if isinstance(each, Step | Deep | Repeat) else fit(each) for each in records]


def _taken_from(records: deque[Record]) -> Iterator[Record]:
    while records:
        yield records.popleft()
