"""Asking something of a live run."""

from msgspec.structs import replace

from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.run import FINISHED, Run
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.trace.control import read_control, write_control

REQUESTS = ("deep", "perturb", "pause", "resume")


def ask(run: Run, request: str, steps: int = 1, modes: str = "") -> str:
    """Return what will happen, in words."""
    if request not in REQUESTS:
        raise OptionError(f"a run can be asked for {', '.join(REQUESTS)}, not for {request!r}")
    if (state := run.state) in FINISHED:
        raise TraceError(f"run {run.path.name} has {state}")
    if request == "pause" and (unwatched := _unwatched_ranks(run)):
        raise TraceError(
            f"probe is not in {plural(unwatched, 'rank')} of this job, which would wait for the paused ones "
            "in a collective until it times out"
        )
    control = read_control(run.path)
    control = replace(control, requests=control.requests + 1)
    when = ", once the run is resumed" if control.paused else ""
    if request == "perturb":
        write_control(run.path, replace(control, perturbed_steps=control.perturbed_steps + steps, perturb_modes=modes))
        return f"asked for {plural(steps, 'perturbed step')}{when}"
    if request == "deep":
        write_control(run.path, replace(control, deep_steps=control.deep_steps + steps))
        return f"asked for {plural(steps, 'deep step')}{when}"
    write_control(run.path, replace(control, paused=request == "pause"))
    return "the run will pause at the end of its step" if request == "pause" else "the run will go on"


def _unwatched_ranks(run: Run) -> int:
    headers = [tail.summary.header for tail in run.tails.values() if tail.summary.header and not tail.summary.ended]
    return max((each.world_size for each in headers), default=0) - len({each.rank for each in headers})
