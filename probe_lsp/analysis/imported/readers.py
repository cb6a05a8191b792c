"""An imported process, behind the interfaces by which a trace is read."""

import math
import weakref
from collections.abc import Iterator
from pathlib import Path

from probe_lsp.analysis.imported.importer import Importer
from probe_lsp.trace.reader import Cursor, Tail
from probe_lsp.trace.records import Record

_importers: weakref.WeakValueDictionary[Path, Importer] = weakref.WeakValueDictionary()


def importer_of(process: Path) -> Importer:
    """Shared by all who read the process, since parsing is most of the cost."""
    return _importers.get(process) or _importers.setdefault(process, Importer(process))


class ImportedCursor(Cursor):
    """When the dump has been written over, it starts again from the first record."""

    def __init__(self, process: Path, kinds: tuple[type, ...]) -> None:
        super().__init__(process, kinds=kinds)
        self._importer = importer_of(process)
        self._records: list[Record] = []

    def progress(self) -> tuple[int, int]:
        return self._importer.progress()

    def __iter__(self) -> Iterator[Record]:
        self._importer.refresh()
        if self._records is not self._importer.records:
            self._records, self._offset = self._importer.records, 0
        while self._offset < len(self._records):
            self._offset += 1
            if isinstance(record := self._records[self._offset - 1], self._kinds or object):
                yield record


class ImportedTail(Tail):
    def __init__(self, process: Path) -> None:
        super().__init__(process)
        self._importer = importer_of(process)
        # A dump is left as it is, and gets no index.
        self.cursor, self.is_indexed = ImportedCursor(process, ()), True

    def refresh(self, deadline: float = math.inf) -> bool:
        self.has_caught_up = self._importer.refresh(math.inf if self.has_caught_up else deadline)
        known, self.summary = self.summary, self._importer.summary
        return known is not self.summary
