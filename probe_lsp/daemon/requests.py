"""Asking something of a live run."""

from __future__ import annotations

from msgspec.structs import replace

from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.run import Run
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.trace.control import read_control, write_control

REQUESTS = ("deep", "pause", "resume")


def ask(run: Run, request: str, steps: int = 1) -> str:
    """Return what will happen, in words."""
    if request not in REQUESTS:
        raise OptionError(f"a run can be asked for {', '.join(REQUESTS)}, not for {request!r}")
    if (state := run.state) in ("ended", "died"):
        raise TraceError(f"run {run.path.name} has {state}")
    if run.path.is_symlink():
        raise TraceError(f"{run.path} is a link: name the run itself")
    control = read_control(run.path)
    if request == "deep":
        write_control(run.path, replace(control, deep_steps=control.deep_steps + steps))
        return f"asked for {plural(steps, 'deep step')}" + (", once the run is resumed" if control.paused else "")
    write_control(run.path, replace(control, paused=request == "pause"))
    return "the run will pause at the end of its step" if request == "pause" else "the run will go on"
