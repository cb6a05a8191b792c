"""Reading one process's trace, also while it grows."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from probe_lsp.trace import layout
from probe_lsp.trace.framing import FrameReader, read_single
from probe_lsp.trace.records import Gap, Record
from probe_lsp.trace.summary import Summary

_DAMAGE = "damaged records in"


def is_damage(gap: str) -> bool:
    return gap.startswith(_DAMAGE)


class Cursor:
    """Each pass over it gives the records that have come since the last. Damage appears among them as a gap.

    With `kinds`, all other records are passed over without being decoded, and so is damage.
    """

    def __init__(self, process: Path, segment: int = 0, offset: int = 0, kinds: tuple[type, ...] = ()) -> None:
        self.process, self._segment, self._offset, self._kinds = process, segment, offset, kinds
        self._stamp: layout.Stamp | None = None

    @property
    def position(self) -> tuple[int, int]:
        """The segment, and the offset in it after the last record that was given."""
        return self._segment, self._offset

    def __iter__(self) -> Iterator[Record]:
        for number in layout.segment_numbers(self.process):
            if number < self._segment:
                continue
            path = layout.segment_path(self.process, number)
            stamp = layout.stamp_of(path)
            if number > self._segment:
                self._segment, self._offset = number, 0
            elif stamp == self._stamp:
                continue
            # A segment that was thinned meanwhile has other records at the old offset.
            was_rewritten = self._offset and stamp and self._stamp and stamp.inode != self._stamp.inode
            reader = FrameReader[Record](path, Record, self._offset, self._kinds)
            for record in reader if stamp else ():
                self._offset = reader.offset
                yield record
            self._offset, self._stamp = reader.offset, stamp
            if reader.damaged and not was_rewritten:
                yield Gap(f"{_DAMAGE} {self.process.name}/{path.name} were passed over")


class Tail:
    """A process's summary, kept up to date: its index, and what was appended after that."""

    def __init__(self, process: Path) -> None:
        self.process = process
        self.summary = Summary()
        self._cursor = Cursor(process)
        self._index_stamp: layout.Stamp | None = None

    def refresh(self) -> bool:
        """Return whether there was anything to read. A missing or damaged index is rebuilt in memory."""
        index = self.process / layout.INDEX
        stamp, has_changed = layout.stamp_of(index), False
        if stamp and stamp != self._index_stamp:
            self.summary = read_single(index, Summary) or Summary()
            self._cursor = Cursor(self.process, self.summary.segment, self.summary.offset)
            self._index_stamp, has_changed = stamp, True
        for record in self._cursor:
            self.summary.add(record)
            has_changed = True
        return has_changed


def read_records(process: Path) -> Iterator[Record]:
    return iter(Cursor(process))


def read_summary(process: Path) -> Summary:
    tail = Tail(process)
    tail.refresh()
    return tail.summary
