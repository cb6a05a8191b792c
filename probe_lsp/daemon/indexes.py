"""Writing a run's merged index, and the indexes that its processes can no longer write themselves."""

from __future__ import annotations

import os
from pathlib import Path

from probe_lsp.analysis.report import merge
from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout
from probe_lsp.trace.framing import read_single
from probe_lsp.trace.marks import Merged
from probe_lsp.trace.reader import Cursor
from probe_lsp.trace.summary import Summary
from probe_lsp.trace.writer import write_index


def merged(run: Run, state: str) -> Merged:
    report = merge([tail.summary for tail in run.tails.values()])
    return Merged(state, run.written, report.processes, report.steps, report.deep_steps, report.gaps, report.findings)


def stored_index(process: Path) -> Summary | None:
    return read_single(process / layout.INDEX, Summary)


def rebuild_index(process: Path, for_good: bool = False) -> None:
    """If it is missing, damaged or behind. `for_good` makes it point past the last segment, which may then change."""
    stored = stored_index(process)
    summary = stored or Summary()
    reach = (summary.segment, summary.offset)
    cursor = Cursor(process, *reach)
    for record in cursor:
        summary.add(record)
    summary.segment, summary.offset = cursor.position
    if for_good and summary.offset:
        summary.segment, summary.offset = summary.segment + 1, 0
    if stored is None or reach != (summary.segment, summary.offset):
        written = layout.last_written(process)
        write_index(process, summary)
        # A fresh index is a process's sign of life.
        os.utime(process / layout.INDEX, (written, written), follow_symlinks=False)
