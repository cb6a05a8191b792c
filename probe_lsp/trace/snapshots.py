"""The text that a run's source files had when they ran."""

from collections.abc import Iterable
from pathlib import Path

from probe_lsp.trace.reader import Cursor
from probe_lsp.trace.records import Source

# A few kilobytes of zlib can stand for millions of lines.
MOST_BYTES = 128 << 20
_BYTES_OF_A_LINE = 64


class Snapshots:
    """A trace is searched only as far as is needed to find the file that is asked for."""

    def __init__(self) -> None:
        self._cursors: dict[tuple[Path, int], Cursor] = {}
        self._sources: dict[str, Source] = {}
        self._lines: dict[str, list[str]] = {}
        self._room = MOST_BYTES

    def lines_of(self, file: str, starts: Iterable[tuple[Path, int]]) -> list[str] | None:
        """`starts` has each process to search, and the segment to begin with."""
        if file not in self._lines and self._room > 0 and self._search(file, starts):
            lines = self._lines[file] = self._sources[file].lines()
            self._room -= sum(map(len, lines)) + _BYTES_OF_A_LINE * len(lines)
        return self._lines.get(file) or None

    def _search(self, file: str, starts: Iterable[tuple[Path, int]]) -> bool:
        if file in self._sources:
            return True
        for start in starts:
            cursor = self._cursors.setdefault(start, Cursor(*start, kinds=(Source,)))
            cursor.rewind()
            for record in cursor:
                if isinstance(record, Source):
                    self._sources.setdefault(record.file, record)
                    if record.file == file:
                        return True
        return False
