"""The run that the editor shows, laid over the editor's text."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from probe_lsp.analysis.history import History
from probe_lsp.analysis.modules import ModuleTree
from probe_lsp.analysis.report import merge
from probe_lsp.analysis.run import Run
from probe_lsp.errors import OptionError
from probe_lsp.server.documents import Documents, EditedProject
from probe_lsp.settings import Settings
from probe_lsp.source.edits import Span
from probe_lsp.source.folders import Folders
from probe_lsp.source.project import Text
from probe_lsp.trace import layout
from probe_lsp.trace.reader import is_damage
from probe_lsp.trace.records import Location

# msprobe writes its files in place, so each is unreadable for a moment.
SECONDS_UNTIL_DAMAGED = 2.0
_UNREADABLE_STEP = re.compile(r"step \d+: step\d+/", re.IGNORECASE)


class Shown:
    def __init__(self, path: Path, folders: Folders, documents: Documents) -> None:
        self.run, self.documents, self._folders = Run(path), documents, folders
        self.history: History | None = None
        self._read: object = None
        self._segments: dict[Path, set[int]] = {}
        # Records have come before those that were read, as when a run is copied in.
        self.is_outdated = False
        self._unreadable_since: dict[str, float] = {}
        self.report = merge([])
        self.settings_error: str | None = None
        self._settings = Settings()
        self._mappings: dict[str, str] = {}
        self.project = EditedProject(self.run, folders, {}, documents)

    def look_around(self, editor_mappings: Mapping[str, str]) -> None:
        """Take in what changes apart from the trace: settings, and files that have come or gone."""
        try:
            self._settings, self.settings_error = self.run.settings(), None
        except OptionError as error:
            self.settings_error = str(error)
        mappings = self._settings.paths | dict(editor_mappings)
        if mappings != self._mappings:
            self._mappings = mappings
            self.project = EditedProject(self.run, self._folders, mappings, self.documents)
        self.project.search_again()

    def refresh(self) -> None:
        self.run.refresh()
        self._look_for_late_segments()
        self.report = self.run.report(self.project, self._settings, compared=True)
        unreadable = filter(_UNREADABLE_STEP.match, self.report.gaps)
        self._unreadable_since = {gap: self._unreadable_since.get(gap, time.monotonic()) for gap in unreadable}
        # Ranks run the same code. A launcher or a helper process may have run none of it.
        tails = self.run.tails
        process = next((path for path, tail in tails.items() if tail.summary.deep_steps), next(iter(tails), None))
        # The header changes when msprobe writes a dump over the last.
        read = process and (process, tails[process].summary.header)
        if read != self._read:
            self._read, self.history = read, History(process) if process else None

    def _look_for_late_segments(self) -> None:
        for process in self.run.tails:
            known, now = self._segments.get(process), set(layout.segment_numbers(process))
            self.is_outdated |= bool(known and min(now - known, default=math.inf) < max(known))
            self._segments[process] = now

    def damage(self) -> list[str]:
        lasting = (
            gap for gap, since in self._unreadable_since.items() if time.monotonic() - since > SECONDS_UNTIL_DAMAGED
        )
        return [*filter(is_damage, self.report.gaps), *(self.history.damage if self.history else ()), *lasting]

    def module_tree(self) -> ModuleTree | None:
        return ModuleTree(self.history, self.run.last_step, self.report.findings) if self.history else None

    def traced_expressions(self, text: Text) -> Iterator[tuple[Location, Span]]:
        """Those in a document that are still as they ran."""
        for places in self.history.places.values() if self.history else ():
            spot = self.project.spot(next(iter(places)))
            if spot and spot.text.name == text.name:
                followed = ((place, self.project.follow(place, text)) for place in places)
                yield from ((place, span) for place, (span, is_intact) in followed if is_intact)
