"""A run that is open for browsing: its report, its sources, and the course of the one process that is shown."""

from pathlib import Path

from probe_lsp.analysis.browsing.anomalies import Anomalies
from probe_lsp.analysis.browsing.course import Course
from probe_lsp.analysis.browsing.moment import Moment
from probe_lsp.analysis.browsing.ranking import Ranking
from probe_lsp.analysis.report import merge
from probe_lsp.analysis.run import Run
from probe_lsp.errors import OptionError
from probe_lsp.settings import Settings
from probe_lsp.source.folders import Folders
from probe_lsp.source.project import Project
from probe_lsp.trace.reader import share_read
from probe_lsp.trace.records import Finding

# A run without an index is read so long before anything is drawn.
SECONDS_TO_OPEN = 0.1


class Opened:
    """Raises ProbeError or OSError for a run that cannot be read."""

    def __init__(self, path: Path) -> None:
        self.run = Run(path, SECONDS_TO_OPEN)
        self.settings_error: str | None = None
        try:
            self._settings = self.run.settings()
        except OptionError as error:
            self._settings, self.settings_error = Settings(), str(error)
        folders = Folders(list(dict.fromkeys([path.absolute().parent.parent, Path.cwd()])))
        self.project = Project(self.run.snapshot_of, folders, self._settings.paths)
        self.report, self.state = merge([]), self.run.state
        # Until there is a process, that of the run itself, which holds no records.
        self.course = Course(path)
        self._is_process_chosen = False
        self._ranking = Ranking([])
        self._anomalies: tuple[Moment, list[Finding], Anomalies] | None = None
        self._take_in()

    def refresh(self, seconds: float) -> bool:
        """Return whether anything is new. The course has to be read apart from this, since that takes long."""
        has_changed, before = self.run.refresh(seconds), self.state
        self.state = self.run.state
        if has_changed:
            self._take_in()
        return has_changed or self.state != before

    def read(self, seconds: float) -> bool:
        """A slice of the index if there is none, and else of the course. Return whether that was all."""
        if self.run.is_reading:
            self.refresh(seconds)
            return False
        return self.course.read(seconds)

    def share_read(self) -> float:
        return self.run.share_read() if self.run.is_reading else share_read([self.course.cursor])

    @property
    def processes(self) -> list[Path]:
        """By rank, without launchers and helpers that ran no step."""
        tails = self.run.tails
        busy = [path for path, tail in tails.items() if tail.summary.steps or tail.summary.inference_steps]
        return sorted(busy or tails, key=self.rank_of)

    def rank_of(self, process: Path) -> int:
        tail = self.run.tails.get(process)
        return tail.summary.header.rank if tail and tail.summary.header else 0

    def show_process(self, process: Path) -> None:
        self._is_process_chosen = True
        if process != self.course.process:
            self.course = Course(process)

    def process_of(self, finding: Finding) -> Path | None:
        found = (each for each in self.processes if finding.id in self.run.tails[each].summary.findings)
        return min(found, key=lambda each: self.rank_of(each) != finding.rank, default=None)

    @property
    def ranking(self) -> Ranking:
        if self._ranking.records is not self.course.perturbed:
            self._ranking = Ranking(self.course.perturbed)
        return self._ranking

    def anomalies(self, moment: Moment) -> Anomalies:
        findings, known = self.report.findings, self._anomalies
        if not (known and known[0] is moment and known[1] is findings):
            known = self._anomalies = moment, findings, Anomalies(moment, findings, self.course.sites)
        return known[2]

    def _take_in(self) -> None:
        if self.run.is_reading:
            return
        self.report = self.run.report(self.project, self._settings, compared=True)
        if self.processes and not (self._is_process_chosen and self.course.process in self.run.tails):
            blamed = self.process_of(self.report.findings[0]) if self.report.findings else None
            self.show_process(blamed or self.processes[0])
            # A launcher's trace may come before any rank's.
            self._is_process_chosen = self.report.steps > 0
