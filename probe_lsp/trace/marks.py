"""The files about a run as a whole: who launched it, and the daemon's merged index."""

from contextlib import suppress
from pathlib import Path

import msgspec

from probe_lsp.errors import TraceError
from probe_lsp.trace.framing import read_single, write_single
from probe_lsp.trace.limits import Many
from probe_lsp.trace.records import Finding


class Launcher(msgspec.Struct, frozen=True):
    """The process that `probe run` became. More workers may come as long as it lives."""

    pid: int
    host: str
    started: float


class Merged(msgspec.Struct, frozen=True):
    """All processes together, with the findings that the project silences too."""

    state: str
    # When a process last wrote its index. After a later write, `state` no longer holds.
    written: float
    processes: int
    steps: int
    deep_steps: int
    gaps: Many[str]
    findings: Many[Finding]


FILES = {Launcher: "launcher.msgpack", Merged: "merged.msgpack"}


def read_mark[Mark: (Launcher, Merged)](run: Path, kind: type[Mark]) -> Mark | None:
    with suppress(OSError, TraceError):
        return read_single(run / FILES[kind], kind)
    return None


def write_mark(run: Path, mark: Launcher | Merged) -> None:
    write_single(run / FILES[type(mark)], mark)
