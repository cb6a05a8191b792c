"""Runs and their records, whether probe wrote them or they are imported from a dump of msprobe's."""

import os
from pathlib import Path

from probe_lsp.trace import layout, msprobe_layout
from probe_lsp.trace.reader import Cursor, Tail
lazy from probe_lsp.analysis.imported.readers import ImportedCursor, ImportedTail


def runs_at(path: Path) -> list[Path]:
    """Oldest first: those in a dump directory, or the one that it is."""
    return layout.runs(path) or ([path] if layout.is_run(path) or msprobe_layout.is_dump(path) else [])


def find_run(path: Path) -> Path:
    """As `layout.find_run`. A dump of msprobe's may also be named by one of its files, or by the folder that has it."""
    if msprobe_layout.is_process(path.absolute().parent) and path.is_file():
        return path.parent
    if path.is_dir() and not layout.runs(path) and not layout.is_run(path):
        inside = [path] if msprobe_layout.is_dump(path) else [path / name for name in os.listdir(path)]
        if dumps := list(filter(msprobe_layout.is_dump, inside)):
            return max(dumps, key=msprobe_layout.written)
    return layout.find_run(path)


def start_order(run: Path) -> tuple[bool, str]:
    return layout.by_start(run.name if layout.is_run_name(run.name) else msprobe_layout.time_stamp(run))


def processes_of(run: Path) -> list[Path]:
    return layout.processes(run) or ([] if layout.is_run_name(run.name) else msprobe_layout.processes(run))


def cursor_of(process: Path, segment: int = 0, offset: int = 0, kinds: tuple[type, ...] = ()) -> Cursor:
    """An imported process has no segments, and is read from its start."""
    if not msprobe_layout.is_process(process):
        return Cursor(process, segment, offset, kinds)
    return ImportedCursor(process, kinds)


def tail_of(process: Path) -> Tail:
    if not msprobe_layout.is_process(process):
        return Tail(process)
    return ImportedTail(process)
