"""Reading one process's trace, also while it grows."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from probe_lsp.trace import layout
from probe_lsp.trace.framing import FrameReader, read_single, write_single
from probe_lsp.trace.records import Gap, Record
from probe_lsp.trace.summary import Summary


class Cursor:
    """Each pass over it gives the records that have come since the last. Damage appears among them as a gap.

    With `kinds`, all other records are passed over without being decoded, and so is damage.
    """

    def __init__(self, process: Path, segment: int = 0, offset: int = 0, kinds: tuple[type, ...] = ()) -> None:
        self.process, self._segment, self._offset, self._kinds = process, segment, offset, kinds
        self._start = segment, offset
        self._stamp: layout.Stamp | None = None
        # The size that each segment had when it was read.
        self._sizes: dict[int, int] = {}
        self.record_type: Any = Record
        # Whether all that it has passed was there whole, as it is not while a run is being copied in.
        self.is_seamless = True

    @property
    def position(self) -> tuple[int, int]:
        """The segment, and the offset in it after the last record that was given."""
        return self._segment, self._offset

    def progress(self) -> tuple[int, int]:
        """The bytes that it has passed, and all that there are."""
        sizes = {number: self._size_of(number) for number in layout.segment_numbers(self.process)}
        passed = sum(size for number, size in sizes.items() if number < self._segment)
        return passed + min(self._offset, sizes.get(self._segment, 0)), sum(sizes.values())

    def rewind(self) -> bool:
        """Go back to its start if records have arrived behind it, as by rsync or NFS, and return whether it did."""
        numbers = layout.segment_numbers(self.process) if self._segment > self._start[0] else []
        behind = (number for number in numbers if self._start[0] <= number < self._segment)
        if is_overtaken := any(self._size_of(number) > self._sizes.get(number, 0) for number in behind):
            self._segment, self._offset = self._start
            self._stamp, self._sizes, self.is_seamless = None, {}, True
        return is_overtaken

    def __iter__(self) -> Iterator[Record]:
        for number in layout.segment_numbers(self.process):
            if number < self._segment:
                continue
            path = layout.segment_path(self.process, number)
            stamp = layout.stamp_of(path)
            if number > self._segment:
                self.is_seamless &= number == self._segment + 1 and self._offset == self._sizes.get(self._segment)
                self._segment, self._offset = number, 0
            elif stamp == self._stamp and number in self._sizes:
                continue
            # A segment that was thinned meanwhile has other records at the old offset.
            was_rewritten = self._offset and stamp and self._stamp and stamp.inode != self._stamp.inode
            reader = FrameReader[Record](path, self.record_type, self._offset, self._kinds)
            for record in reader:
                self._offset = reader.offset
                yield record
            self._offset, self._stamp = reader.offset, stamp
            self._sizes[number] = stamp.size if stamp else 0
            if reader.damaged and not was_rewritten:
                yield Gap(f"damaged records in {self.process.name}/{path.name} were passed over", "damaged")

    def _size_of(self, segment: int) -> int:
        stamp = layout.stamp_of(layout.segment_path(self.process, segment))
        return stamp.size if stamp else 0


class Slices:
    """Work that can be left off after any of its items. Once it is done, it begins anew."""

    def __init__(self) -> None:
        self._rest: Iterator[object] | None = None

    def run(self, begin: Callable[[], Iterator[object]], deadline: float = math.inf) -> bool:
        """Until a moment of `time.monotonic`. Return whether it is done."""
        rest, self._rest = self._rest or begin(), None
        for _ in rest:
            if time.monotonic() > deadline:
                self._rest = rest
                return False
        return True


class Tail:
    """A process's summary, kept up to date: its index, and what was appended after that."""

    def __init__(self, process: Path) -> None:
        self.process = process
        self.summary = Summary()
        self.cursor = Cursor(process)
        self.is_indexed = False
        # While it is not, the summary is of a part of the history alone.
        self.has_caught_up = False
        self._index_stamp: layout.Stamp | None = None
        self._has_changed = False
        self._slices = Slices()

    def refresh(self, deadline: float = math.inf) -> bool:
        """Return whether there was anything to read. The deadline is for a history that no index sums up."""
        index = self.process / layout.INDEX
        stamp = layout.stamp_of(index)
        self._has_changed = stamp not in (None, self._index_stamp) or self.cursor.rewind()
        if self._has_changed:
            stored = read_single(index, Summary)
            self.summary, self._index_stamp = stored or Summary(), stamp
            self.is_indexed = self.has_caught_up = stored is not None
            self.cursor = Cursor(self.process, self.summary.segment, self.summary.offset)
            self._slices = Slices()
        if self.has_caught_up:
            self._slices.run(self._read)
        # A rank that waits for its turn holds no file open.
        elif time.monotonic() < deadline:
            self.has_caught_up = self._slices.run(self._read, deadline)
            self._has_changed |= self.has_caught_up
        return self._has_changed

    def store_index(self, for_good: bool = False) -> None:
        """For a process that writes no more. `for_good` makes it point past the last segment, which may then change."""
        if not (for_good or self.cursor.is_seamless):
            return
        segment, offset = self.cursor.position
        self.summary.segment, self.summary.offset = (segment + 1, 0) if for_good and offset else (segment, offset)
        index, written = self.process / layout.INDEX, layout.last_written(self.process)
        write_single(index, self.summary)
        # A fresh index is a process's sign of life.
        os.utime(index, (written, written), follow_symlinks=False)
        self.is_indexed, self._index_stamp = True, layout.stamp_of(index)

    def _read(self) -> Iterator[None]:
        for record in self.cursor:
            self.summary.segment, self._has_changed = self.cursor.position[0], True
            self.summary.add(record)
            yield


def share_read(cursors: Iterable[Cursor]) -> float:
    parts = [cursor.progress() for cursor in cursors]
    return sum(passed for passed, _ in parts) / max(sum(total for _, total in parts), 1)


def read_records(process: Path) -> Iterator[Record]:
    return iter(Cursor(process))


def read_summary(process: Path) -> Summary:
    tail = Tail(process)
    tail.refresh()
    return tail.summary
