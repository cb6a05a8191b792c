"""The run that the editor shows, laid over the editor's text."""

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
from probe_lsp.trace.records import Location

# msprobe writes its files in place, so each is unreadable for a moment.
SECONDS_UNTIL_DAMAGED = 2.0
# A run without an index is read so long at a time, and requests are answered in between.
SECONDS_OF_REBUILDING = 0.02


class Shown:
    def __init__(self, path: Path, folders: Folders, documents: Documents) -> None:
        self.run, self.documents, self._folders = Run(path, SECONDS_OF_REBUILDING), documents, folders
        self.history: History | None = None
        self._unreadable_since: dict[str, float] = {}
        self.report = merge([])
        self._traced: dict[str, tuple[object, list[tuple[Location, Span]]]] = {}
        self._tree: tuple[object, ModuleTree | None] = (None, None)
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

    def lay_over_text(self) -> None:
        """After any change, to the run or to a text."""
        self.project.forget_spots()
        self.report = self.run.report(self.project, self._settings, compared=True)
        self._traced.clear()

    def refresh(self) -> None:
        self.run.refresh(SECONDS_OF_REBUILDING)
        unreadable = self.run.gaps_of("unreadable")
        self._unreadable_since = {gap: self._unreadable_since.get(gap, time.monotonic()) for gap in unreadable}
        # Ranks run the same code. A launcher or a helper process may have run none of it.
        tails = self.run.tails
        process = next((path for path, tail in tails.items() if tail.summary.deep_steps), next(iter(tails), None))
        if process != (self.history and self.history.process):
            self.history = History(process) if process else None

    def damage(self) -> list[str]:
        lasting = (
            gap for gap, since in self._unreadable_since.items() if time.monotonic() - since > SECONDS_UNTIL_DAMAGED
        )
        return [*self.run.gaps_of("damaged"), *(self.history.damage if self.history else ()), *lasting]

    def module_tree(self) -> ModuleTree | None:
        """It is kept, since a large model's takes long to build."""
        history, last_step = self.history, self.run.last_step
        key = (history, history and history.revision, last_step, self.report.findings)
        if key != self._tree[0]:
            self._tree = key, ModuleTree(history, last_step, self.report.findings) if history else None
        return self._tree[1]

    def traced_expressions(self, text: Text) -> list[tuple[Location, Span]]:
        """Those in a document that are still as they ran."""
        key = self.history and len(self.history.sites)
        if text.name not in self._traced or self._traced[text.name][0] != key:
            self._traced[text.name] = key, list(self._follow_expressions(text))
        return self._traced[text.name][1]

    def _follow_expressions(self, text: Text) -> Iterator[tuple[Location, Span]]:
        for places in self.history.places.values() if self.history else ():
            spot = self.project.spot(next(iter(places)))
            if spot and spot.text.name == text.name:
                followed = ((place, self.project.follow(place, text)) for place in places)
                yield from ((place, span) for place, (span, is_intact) in followed if is_intact)
