"""The text that a run's source files had when they ran."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from probe_lsp.trace.reader import Cursor
from probe_lsp.trace.records import LARGEST_SOURCE, Source


class Snapshots:
    """A trace is searched only as far as is needed to find the file that is asked for."""

    def __init__(self) -> None:
        self._cursors: dict[Path, Cursor] = {}
        self._deflated: dict[str, bytes] = {}
        self._lines: dict[str, list[str]] = {}

    def lines_of(self, file: str, processes: Iterable[Path]) -> list[str] | None:
        if file not in self._lines and self._search(file, processes):
            with suppress(zlib.error):
                # A character takes up to four bytes.
                content = zlib.decompressobj().decompress(self._deflated[file], 4 * LARGEST_SOURCE)
                self._lines[file] = content.decode(errors="replace").split("\n")
        return self._lines.get(file)

    def _search(self, file: str, processes: Iterable[Path]) -> bool:
        if file in self._deflated:
            return True
        for process in processes:
            for record in self._cursors.setdefault(process, Cursor(process, kinds=(Source,))):
                if isinstance(record, Source):
                    self._deflated.setdefault(record.file, record.deflated)
                    if record.file == file:
                        return True
        return False
