"""Writing a run's merged index, and the indexes that its processes can no longer write themselves."""

from pathlib import Path

from probe_lsp.analysis.report import merge
from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout
from probe_lsp.trace.framing import read_single
from probe_lsp.trace.marks import Merged
from probe_lsp.trace.reader import Tail
from probe_lsp.trace.summary import Summary


def merged(run: Run, state: str) -> Merged:
    report = merge([tail.summary for tail in run.tails.values()])
    return Merged(state, run.written, report.processes, report.steps, report.deep_steps, report.gaps, report.findings)


def stored_index(process: Path) -> Summary | None:
    return read_single(process / layout.INDEX, Summary)


def rebuild_index(process: Path, for_good: bool = False) -> None:
    """If it is missing, damaged or behind. `for_good` makes it point past the last segment, which may then change."""
    tail = Tail(process)
    tail.refresh()
    stored, (segment, offset) = stored_index(process), tail.cursor.position
    if stored is None or (stored.segment, stored.offset) != (segment, offset) or (for_good and offset):
        tail.store_index(for_good)
