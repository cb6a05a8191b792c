"""A run's source files as they are today."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from probe_lsp.source.edits import Edits, Followed, Span, follow_line, span_of
from probe_lsp.source.files import find_file, read_lines
from probe_lsp.source.folders import Folders
from probe_lsp.trace.layout import Stamp, stamp_of
from probe_lsp.trace.records import Location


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
    """Reads the files on disk, again whenever they have changed."""

    def __init__(
        self,
        snapshot_of: Callable[[str], Sequence[str] | None],
        folders: Folders,
        mappings: Mapping[str, str],
        run: Path = Path(),
    ) -> None:
        self._snapshot_of, self._folders, self._mappings, self._run = snapshot_of, folders, mappings, run
        self._paths: dict[str, Path | None] = {}
        self._on_disk: dict[Path, tuple[Stamp | None, list[str] | None]] = {}
        self._edits: dict[str, tuple[Sequence[str], Edits]] = {}

    def search_again(self) -> None:
        """For the files that were not found, or are gone."""
        self._paths = {file: path for file, path in self._paths.items() if path and os.path.exists(path)}

    def spot(self, location: Location) -> Spot | None:
        text = self.text_for(location.file, self._snapshot_of(location.file) or [location.text])
        return Spot(text, *self.follow(location, text)) if text else None

    def follow(self, location: Location, text: Text) -> Followed:
        """Into the text that its file has today."""
        known = self._edits.get(location.file)
        if (known is None or known[0] is not text.lines) and (snapshot := self._snapshot_of(location.file)):
            known = self._edits[location.file] = (text.lines, Edits(snapshot, text.lines))
        return known[1].follow(span_of(location)) if known else follow_line(location, text.lines)

    def text_for(self, file: str, recorded: Sequence[str]) -> Text | None:
        if file not in self._paths:
            self._paths[file] = find_file(file, recorded, self._folders, self._mappings, self._run)
        path = self._paths[file]
        return self.text_at(path) if path else None

    def text_at(self, path: Path) -> Text | None:
        try:
            stamp = stamp_of(path)
        except OSError, ValueError:
            return None
        if path not in self._on_disk or self._on_disk[path][0] != stamp:
            self._on_disk[path] = (stamp, read_lines(path))
        lines = self._on_disk[path][1]
        return None if lines is None else Text(str(path), lines)
