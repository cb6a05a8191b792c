"""The workspace's text as the editor has it, saved or not, and positions in the editor's units."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lsprotocol import types
from pygls.uris import from_fs_path, to_fs_path
from pygls.workspace import TextDocument, Workspace

from probe_lsp.analysis.run import Run
from probe_lsp.source.edits import Point, Span, split_lines
from probe_lsp.source.files import LEAST_LIKENESS, likeness
from probe_lsp.source.folders import Folders
from probe_lsp.source.project import Project, Spot, Text
from probe_lsp.trace.records import Location

# pygls also ends a line at a form feed and at U+2028, and would then apply edits to the wrong line.
TextDocument.lines = property(lambda self: io.StringIO(self.source, newline="").readlines())  # type: ignore[assignment]


class Documents:
    """A text's name is its URI."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._codec = workspace, workspace.position_codec
        self.files: dict[str, Text] = {}
        self.cells: dict[str, Text] = {}
        self._known: dict[str, tuple[str, Text]] = {}

    def sync(self) -> None:
        known, self._known, self.files, self.cells = self._known, {}, {}, {}
        for document in self._workspace.text_documents.values():
            uri, source = document.uri, document.source
            text = known[uri][1] if uri in known and known[uri][0] is source else Text(uri, split_lines(source))
            self._known[uri] = (source, text)
            if self._workspace.get_notebook_document(cell_uri=uri):
                self.cells[uri] = text
            elif uri.startswith("file:") and (path := to_fs_path(uri)):
                self.files[os.path.realpath(path)] = text

    def text(self, uri: str) -> Text | None:
        known = self._known.get(self._workspace.get_text_document(uri).uri)
        return known[1] if known else None

    def position(self, text: Text, point: Point) -> types.Position:
        line = text.lines[point.line] if point.line < len(text.lines) else ""
        before = line[: point.column]
        return types.Position(point.line, len(before) if before.isascii() else self._codec.client_num_units(before))

    def range(self, text: Text, span: Span) -> types.Range:
        return types.Range(self.position(text, span.start), self.position(text, span.end))

    def location(self, spot: Spot) -> types.Location:
        return types.Location(spot.text.name, self.range(spot.text, spot.span))

    def point(self, text: Text, position: types.Position) -> Point:
        found = self._codec.position_from_client_units(text.lines, position)
        return Point(found.line, found.character)


class EditedProject(Project):
    """Open documents come before the disk, and code that is in no file is looked for in notebook cells."""

    def __init__(self, run: Run, folders: Folders, mappings: Mapping[str, str], documents: Documents) -> None:
        super().__init__(run.snapshot_of, folders, mappings, run.path)
        self._documents = documents
        # Remembered, so that a finding fades and does not vanish when its cell is rewritten.
        self._cell_of: dict[str, str] = {}
        self._texts: dict[str, Text | None] = {}
        self._spots: dict[Location, Spot | None] = {}

    def forget_spots(self) -> None:
        """They are remembered from one change to the next, since every request asks for many."""
        self._texts, self._spots = {}, {}

    def spot(self, location: Location) -> Spot | None:
        if location not in self._spots:
            self._spots[location] = super().spot(location)
        return self._spots[location]

    def text_for(self, file: str, recorded: Sequence[str]) -> Text | None:
        if not self._texts.get(file):
            self._texts[file] = self._find_text(file, recorded)
        return self._texts[file]

    def _find_text(self, file: str, recorded: Sequence[str]) -> Text | None:
        cells = self._documents.cells
        if text := cells.get(self._cell_of.get(file, "")) or super().text_for(file, recorded):
            return text
        scores = {uri: (likeness(recorded, cell.lines), likeness(cell.lines, recorded)) for uri, cell in cells.items()}
        best = max(scores, key=scores.__getitem__, default=None)
        if best is None or scores[best][0] < LEAST_LIKENESS:
            return None
        self._cell_of[file] = best
        return cells[best]

    def text_at(self, path: Path) -> Text | None:
        if text := self._documents.files.get(os.path.realpath(path)):
            return text
        on_disk = super().text_at(path)
        return on_disk and on_disk._replace(name=from_fs_path(str(path)) or "")

    def location_of(self, place: Location | None) -> types.Location | None:
        spot = self.spot(place) if place else None
        return self._documents.location(spot) if spot else None
