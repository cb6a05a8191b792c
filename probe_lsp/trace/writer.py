"""Appending one process's records to its segments, under a size limit."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path

from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, FrameReader, frame, write_single
from probe_lsp.trace.records import Deep, Graph, Record
from probe_lsp.trace.summary import Summary
from probe_lsp.trace.thinning import thin

SEGMENTS_IN_THE_LIMIT = 16
LARGEST_SEGMENT = 16 << 20
SHARE_FOR_TENSORS = 0.25
SECONDS_BETWEEN_INDEXES = 5.0


def write_index(process: Path, summary: Summary) -> None:
    write_single(process / layout.INDEX, summary)


class TraceWriter:
    """Blocks on the disk and raises OSError, so the training thread never calls it."""

    def __init__(self, process: Path, max_size: int, largest_segment: int = LARGEST_SEGMENT) -> None:
        # The run's folder decides who can get in here.
        process.mkdir(exist_ok=True)
        self.process = process
        self._summary = Summary()
        self._max_size = max_size
        self._segment_size = min(max_size // SEGMENTS_IN_THE_LIMIT, largest_segment, LARGEST_SEGMENT)
        self._tensor_bytes = self._set_aside = 0
        self._finished_sizes: dict[int, int] = {}
        self._times_thinned: dict[int, int] = {}
        self._graph: Graph | None = None
        self._indexed_at = time.monotonic()
        self._open_segment(0)

    def append(self, records: Iterable[Record]) -> None:
        for record in records:
            if isinstance(record, Graph):
                self._graph, self._graph_is_in_segment = record, False
                continue
            # Each segment carries the graphs that it needs, so that it can be thinned by itself.
            if isinstance(record, Deep) and self._graph and not self._graph_is_in_segment:
                self._write(self._graph)
                self._graph_is_in_segment = True
            self._write(record)
            if self._summary.offset >= self._segment_size:
                self._roll_over()
        self._file.flush()
        if time.monotonic() - self._indexed_at > SECONDS_BETWEEN_INDEXES:
            self._write_index()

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
        self._file.close()
        self._write_index()

    def _open_segment(self, number: int) -> None:
        self._file = layout.segment_path(self.process, number).open("xb")
        self._summary.segment, self._summary.offset = number, self._file.write(PREAMBLE)
        self._graph_is_in_segment = False

    def _write(self, record: Record) -> None:
        self._summary.offset += self._file.write(frame(record))
        self._summary.add(record)

    def _write_index(self) -> None:
        write_index(self.process, self._summary)
        self._indexed_at = time.monotonic()

    def _roll_over(self) -> None:
        self._file.close()
        finished = self._summary.segment
        self._finished_sizes[finished], self._times_thinned[finished] = self._summary.offset, 0
        self._open_segment(finished + 1)
        # The index must point past a segment before that segment is rewritten.
        self._file.flush()
        self._write_index()
        self._make_room()

    def _make_room(self) -> None:
        room = self._max_size - self._tensor_bytes - self._set_aside - 2 * self._segment_size
        while self._times_thinned and sum(self._finished_sizes.values()) > room:
            # Each thinning counts as so much youth, which leaves history ever sparser with age.
            number = min(self._times_thinned, key=lambda n: n + self._times_thinned[n] * SEGMENTS_IN_THE_LIMIT)
            path = layout.segment_path(self.process, number)
            records = thin(list(FrameReader[Record](path, Record)), self._summary.findings.values())
            content = PREAMBLE + b"".join(map(frame, records))
            if len(content) < self._finished_sizes[number]:
                layout.replace_file(path, content)
                self._finished_sizes[number] = len(content)
                self._times_thinned[number] += 1
            else:
                del self._times_thinned[number]
