"""A run's control file: the closed set of things that a live run can be asked."""

from contextlib import suppress
from pathlib import Path

import msgspec

from probe_lsp.errors import TraceError
from probe_lsp.trace import layout
from probe_lsp.trace.framing import read_single, write_single
from probe_lsp.trace.limits import Count, Name

CONTROL = "control.msgpack"


class Control(msgspec.Struct, frozen=True):
    # How many were ever asked for, so that each process can tell how many it still owes.
    deep_steps: Count = 0
    paused: bool = False
    # Of any kind, so that ranks can tell whether they are answering the same one.
    requests: Count = 0
    perturbed_steps: Count = 0
    perturb_modes: Name = ""


def read_control(run: Path) -> Control:
    with suppress(OSError, TraceError):
        return read_single(run / CONTROL, Control) or Control()
    return Control()


def write_control(run: Path, control: Control) -> None:
    layout.check_unlinked(run)
    write_single(run / CONTROL, control)
