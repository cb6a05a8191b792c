"""The findings of a run's last comparison, kept beside its traces for the editor and the terminal browser."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from probe_lsp.analysis.report import Report
from probe_lsp.errors import TraceError
from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, FrameReader, frame
from probe_lsp.trace.records import Finding

COMPARISON = "comparison.msgpack"


def store_comparison(run: Path, findings: list[Finding]) -> None:
    layout.check_safe_to_annotate(run)
    layout.replace_file(run / COMPARISON, PREAMBLE + b"".join(map(frame, findings)))


class StoredComparison:
    def __init__(self, run: Path) -> None:
        self._path = run / COMPARISON
        self._stamp: layout.Stamp | None = None
        self._findings: list[Finding] = []

    def refresh(self) -> bool:
        known, self._stamp = self._stamp, layout.stamp_of(self._path)
        if self._stamp != known:
            self._findings = []
            with suppress(OSError, TraceError):
                self._findings = list(FrameReader[Finding](self._path, Finding))
        return self._stamp != known

    def added_to(self, report: Report) -> Report:
        own = {finding.id for finding in report.findings}
        added = [finding for finding in self._findings if finding.id not in own]
        return dataclasses.replace(report, findings=report.findings + added) if added else report
