"""Making room in a dump directory, by giving up what is worth least. A finding is never given up."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from probe_lsp.analysis.comparing.stored import COMPARISON
from probe_lsp.analysis.run import SECONDS_OF_SILENCE_UNTIL_DEAD, Run, is_running
from probe_lsp.daemon.indexes import rebuild_index, stored_index
from probe_lsp.trace import layout, marks
from probe_lsp.trace.control import CONTROL
from probe_lsp.trace.framing import LARGEST_RECORD, PREAMBLE, FrameReader, frame
from probe_lsp.trace.reader import Tail
from probe_lsp.trace.recorded import RECORDED
from probe_lsp.trace.records import Finding, Record
from probe_lsp.trace.thinning import thin

# It gives the bytes that it has freed, a file at a time, so that it can be left off as soon as there is room.
Measure = Callable[[Run, set[layout.Stamp]], Iterator[int]]
# For a process on another host, or in a container, which may only be suspended.
SECONDS_OF_SILENCE_UNTIL_GONE = 24 * 3600
# Thinning holds a segment's records in memory. No probe writes a larger one.
LARGEST_THINNED = 3 * LARGEST_RECORD


def files_of(run: Path) -> list[os.stat_result]:
    found = []
    for folder, below, names in os.walk(run):
        # probe nests no deeper, and a clone may nest without end.
        if folder != str(run):
            below.clear()
        for name in names:
            with suppress(FileNotFoundError):
                found.append(os.lstat(os.path.join(folder, name)))
    return found


def own_tails(run: Run) -> list[Tail]:
    """A link may lead out of the dump directory, so nothing is written through one."""
    return [tail for process, tail in run.tails.items() if not process.is_symlink()]


def drop_routine_statistics(run: Run, done: set[layout.Stamp]) -> Iterator[int]:
    """`done` remembers the segments that have no more to give."""
    findings = [finding for tail in run.tails.values() for finding in tail.summary.findings.values()]
    if all(map(_is_gone, run.tails.values())) and run.tails:
        yield _remove_word_between_ranks(run)
    for segment in _closed_segments(run):
        if layout.stamp_of(segment) not in done:
            freed = _thin(segment, findings)
            done.update(filter(None, [layout.stamp_of(segment)]))
            yield freed


def remove_if_without_findings(run: Run, _: set[layout.Stamp]) -> Iterator[int]:
    """Only probe's own files go, and only the folders that are empty then."""
    tails = own_tails(run)
    if len(tails) < len(run.tails) or any(tail.summary.findings or not _is_gone(tail) for tail in tails):
        return
    if (run.path / COMPARISON).exists() or any((tail.process / RECORDED).exists() for tail in tails):
        return
    freed = 0
    for process in run.tails:
        segments = (layout.segment_path(process, number) for number in layout.segment_numbers(process))
        freed += sum(map(_remove, (*segments, process / layout.INDEX, *process.glob("*.????????.tmp"))))
        with suppress(OSError):
            process.rmdir()
    freed += sum(_remove(run.path / name) for name in (CONTROL, *marks.FILES.values()))
    if os.listdir(run.path) in ([], [".gitignore"]):
        freed += _remove(run.path / ".gitignore")
        run.path.rmdir()
    yield freed


def drop_evidence(run: Run, _: set[layout.Stamp]) -> Iterator[int]:
    """The statistics of the steps around findings, then their tensors, and what the user chose to record."""
    for segment in _closed_segments(run):
        yield _thin(segment, [])
    for tail in own_tails(run):
        yield from map(_remove, list(tail.process.glob("*.safetensors")))
        if _is_gone(tail):
            yield _remove(tail.process / RECORDED)


def _remove_word_between_ranks(run: Run) -> int:
    freed = 0
    for folder in run.path.glob("job-????????"):
        if folder.is_dir() and not folder.is_symlink():
            with suppress(OSError):
                freed += sum(map(_remove, list(folder.iterdir())))
                folder.rmdir()
    return freed


def _closed_segments(run: Run) -> list[Path]:
    """Those that an index points past, the oldest of every process first."""
    closed: list[tuple[int, Path]] = []
    for tail in own_tails(run):
        if _is_gone(tail):
            rebuild_index(tail.process, for_good=True)
        if index := stored_index(tail.process):
            closed += [(each, tail.process) for each in layout.segment_numbers(tail.process) if each < index.segment]
    return [layout.segment_path(process, number) for number, process in sorted(closed)]


def _is_gone(tail: Tail) -> bool:
    """Whether it is sure never to append again."""
    header, silence = tail.summary.header, time.time() - layout.last_written(tail.process)
    if tail.summary.ended:
        return True
    if header and header.host == socket.gethostname():
        return silence > SECONDS_OF_SILENCE_UNTIL_DEAD and not is_running(header)
    return silence > SECONDS_OF_SILENCE_UNTIL_GONE


def _thin(segment: Path, findings: list[Finding]) -> int:
    stamp = layout.stamp_of(segment)
    if stamp is None or stamp.size > LARGEST_THINNED:
        return 0
    reader = FrameReader[Record](segment, Record)
    content = PREAMBLE + b"".join(map(frame, thin(list(reader), findings, keep_one_in=sys.maxsize)))
    # What cannot be read may be a finding, or a later probe's record.
    if reader.damaged or len(content) >= stamp.size:
        return 0
    layout.replace_file(segment, content)
    os.utime(segment, ns=(stamp.modified_ns, stamp.modified_ns), follow_symlinks=False)
    return stamp.size - len(content)


def _remove(path: Path) -> int:
    with suppress(FileNotFoundError):
        size = path.lstat().st_size
        path.unlink()
        return size
    return 0
