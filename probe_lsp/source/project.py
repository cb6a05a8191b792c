"""A run's source files as they are today."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from probe_lsp.source.edits import Edits, Span, span_of
from probe_lsp.source.files import find_file, read_lines
from probe_lsp.source.folders import Folders
from probe_lsp.trace.records import Location

# A location's line may be anywhere in a file whose snapshot is missing, but not beyond this.
_LAST_LINE = 1_000_000


class Text(NamedTuple):
    """A file, or whatever else an editor holds code in."""

    name: str
    lines: Sequence[str]


class Spot(NamedTuple):
    """Where a recorded expression is today."""

    text: Text
    span: Span
    is_intact: bool


class Project:
    """Reads the files on disk. What it has read, it keeps until `forget`."""

    def __init__(
        self, snapshot_of: Callable[[str], Sequence[str] | None], folders: Folders, mappings: Mapping[str, str]
    ) -> None:
        self.snapshot_of, self._folders, self._mappings = snapshot_of, folders, mappings
        self._paths: dict[str, Path | None] = {}
        self._on_disk: dict[Path, list[str] | None] = {}
        self._edits: dict[str, tuple[Sequence[str], Edits]] = {}

    def forget(self) -> None:
        self._paths.clear()
        self._on_disk.clear()

    def spot(self, location: Location) -> Spot | None:
        snapshot = self.snapshot_of(location.file)
        recorded = snapshot or [*[""] * (min(location.line, _LAST_LINE) - 1), location.text]
        text = self.text_for(location.file, recorded)
        if text is None:
            return None
        known = self._edits.get(location.file) if snapshot else None
        if known is None or known[0] is not text.lines:
            known = (text.lines, Edits(recorded, text.lines))
            if snapshot:
                self._edits[location.file] = known
        return Spot(text, *known[1].follow(span_of(location)))

    def text_for(self, file: str, recorded: Sequence[str]) -> Text | None:
        if file not in self._paths:
            self._paths[file] = find_file(file, recorded, self._folders, self._mappings)
        path = self._paths[file]
        return self.text_at(path) if path else None

    def text_at(self, path: Path) -> Text | None:
        if path not in self._on_disk:
            self._on_disk[path] = read_lines(path)
        lines = self._on_disk[path]
        return None if lines is None else Text(str(path), lines)
