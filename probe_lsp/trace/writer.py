"""Appending one process's records to its segments, under a size limit."""

import os
import time
from collections.abc import Iterable
from io import FileIO
from pathlib import Path

from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, FrameReader, frame, write_single
from probe_lsp.trace.records import Deep, Graph, Record
from probe_lsp.trace.summary import Summary
from probe_lsp.trace.thinning import thin

SEGMENTS_IN_THE_LIMIT = 16
# Nothing is appended while a segment is thinned, which must take well under a second.
LARGEST_SEGMENT = 4 << 20
MOST_RECORDS_IN_A_SEGMENT = 20_000
SHARE_FOR_TENSORS = 0.25
SECONDS_BETWEEN_INDEXES = 5.0


def write_index(process: Path, summary: Summary) -> None:
    write_single(process / layout.INDEX, summary)


class TraceWriter:
    """Blocks on the disk, so the training thread never calls it. After an OSError it can go on where it stopped."""

    def __init__(self, process: Path, max_size: int, largest_segment: int = LARGEST_SEGMENT) -> None:
        # The run's folder decides who can get in here.
        process.mkdir(exist_ok=True)
        self.process = process
        self._summary = Summary()
        self._max_size = max_size
        self._segment_size = min(max_size // SEGMENTS_IN_THE_LIMIT, largest_segment, LARGEST_SEGMENT)
        self._tensor_bytes = self._set_aside = self._indexed_segment = 0
        self._finished_sizes: dict[int, int] = {}
        self._times_thinned: dict[int, int] = {}
        self._graph: Graph | None = None
        self._index_due = time.monotonic() + SECONDS_BETWEEN_INDEXES
        try:
            self._begin_segment(0)
        except OSError:
            process.rmdir()
            raise

    def append(self, records: Iterable[Record]) -> None:
        """It keeps each record that it has taken, even if it raises. FileNotFoundError means that the trace is gone."""
        self._roll_over_if_due()
        for record in records:
            if isinstance(record, Graph):
                self._graph, self._graph_is_in_segment = record, False
                continue
            # Each segment carries the graphs that it needs, so that it can be thinned by itself.
            if isinstance(record, Deep) and self._graph and not self._graph_is_in_segment:
                self._take(self._graph)
                self._graph_is_in_segment = True
            self._take(record)
            self._roll_over_if_due()
        self._flush()
        if time.monotonic() > self._index_due:
            self._write_index()
        self._make_room()

    def store_tensors(self, name: str, content: bytes) -> bool:
        if self._tensor_bytes + len(content) > self._max_size * SHARE_FOR_TENSORS:
            return False
        layout.replace_file(self.process / name, content)
        self._tensor_bytes += len(content)
        self._make_room()
        return True

    def set_aside(self, count: int) -> None:
        """Make room for so many more bytes in files that another writes."""
        self._set_aside += count
        self._make_room()

    def close(self) -> None:
        self._sign.close()
        self._write_index()

    def _begin_segment(self, number: int) -> None:
        # Others tell by this open file that the process is watched.
        self._sign = FileIO(os.open(layout.segment_path(self.process, number), os.O_RDONLY | os.O_CREAT, 0o666))
        self._unwritten, self._records_in_segment = bytearray(PREAMBLE), 0
        self._summary.segment, self._summary.offset = number, len(PREAMBLE)
        self._graph_is_in_segment = False

    def _take(self, record: Record) -> None:
        content = frame(record)
        self._unwritten += content
        self._records_in_segment += 1
        self._summary.offset += len(content)
        self._summary.add(record)

    def _flush(self) -> None:
        """Opened each time: that shows a deletion, and NFS sends data and reports a full disk only on `close`."""
        with layout.segment_path(self.process, self._summary.segment).open("r+b", buffering=0) as file:
            written = 0
            while written < len(self._unwritten):
                file.seek(self._summary.offset - len(self._unwritten) + written)
                written += file.write(self._unwritten[written:])
        self._unwritten.clear()

    def _write_index(self) -> None:
        self._flush()
        write_index(self.process, self._summary)
        self._index_due, self._indexed_segment = time.monotonic() + SECONDS_BETWEEN_INDEXES, self._summary.segment

    def _roll_over_if_due(self) -> None:
        finished, size, sign = self._summary.segment, self._summary.offset, self._sign
        if size < self._segment_size and self._records_in_segment < MOST_RECORDS_IN_A_SEGMENT:
            return
        self._flush()
        self._make_room()
        self._begin_segment(finished + 1)
        sign.close()
        self._finished_sizes[finished], self._times_thinned[finished] = size, 0
        self._write_index()

    def _make_room(self) -> None:
        room = self._max_size - self._tensor_bytes - self._set_aside - 2 * self._segment_size
        while self._times_thinned and sum(self._finished_sizes.values()) > room:
            # The index must point past a segment before that segment is rewritten.
            if self._indexed_segment < self._summary.segment:
                self._write_index()
            # Each thinning counts as so much youth, which leaves history ever sparser with age.
            youth = self._max_size // max(1, *self._finished_sizes.values())
            number = min(self._times_thinned, key=lambda n: n + self._times_thinned[n] * youth)
            before = self._finished_sizes[number]
            self._finished_sizes[number] = self._thin(layout.segment_path(self.process, number))
            if self._finished_sizes[number] < before:
                self._times_thinned[number] += 1
            else:
                del self._times_thinned[number]

    def _thin(self, segment: Path) -> int:
        """Return its size."""
        stamp = layout.stamp_of(segment)
        if stamp is None:
            return 0
        records = thin(list(FrameReader[Record](segment, Record)), self._summary.findings.values())
        content = PREAMBLE + b"".join(map(frame, records))
        if len(content) < stamp.size:
            layout.replace_file(segment, content)
        return min(len(content), stamp.size)
