"""Whether a dumped step's non-finite values reached anything that counts, and if so the finding."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from probe_lsp.analysis.evidence import Fault, Symptom
from probe_lsp.analysis.findings import make_finding
from probe_lsp.analysis.imported.entries import Dumped, DumpedStep, Entry
from probe_lsp.analysis.imported.flow import DumpedFlow
from probe_lsp.analysis.imported.graphs import without_update
from probe_lsp.analysis.nonfinite import explain
from probe_lsp.analysis.operators import canonical
from probe_lsp.analysis.origin import Birth
from probe_lsp.analysis.phrases import bad_values
from probe_lsp.trace.records import Finding, Site

_INTENDED = (Birth.MASK, Birth.CONSTANT_NAN, Birth.UNINITIALISED)
_HAVE_WEIGHTS = ("linear", "conv", "embedding", "layer_norm", "batch_norm", "group_norm", "rms_norm")
_RERUN = "run the program under `probe run` to get the exact expression"


class Verdict(NamedTuple):
    finding: Finding
    # The values were there when the step began, so an earlier fault would account for them.
    is_inherited: bool


def loss_of(entries: list[Entry]) -> tuple[Entry, Dumped] | None:
    """The scalar from which the first backward pass began or, without one, the last that could have served."""
    differentiated = {each.forward_key for each in entries if each.direction == "backward"}
    scalars = [
        (entry, output)
        for entry in without_update(entries)
        if entry.direction == "forward" and (entry.key in differentiated or not differentiated)
        for output in entry.outputs
        if not output.operand.shape and "float" in output.operand.dtype and output.requires_grad
    ]
    return next((each for each in scalars[::-1] if each[1].operand.stats.nonfinite), scalars[-1] if scalars else None)


def judge(step: DumpedStep, number: int, rank: int, site_of: Callable[[Entry], Site]) -> Verdict | None:
    for entry in step.entries:
        if entry.direction == "saved" and (finding := _bad_saved_value(entry, number, rank)):
            return Verdict(finding, is_inherited=True)
    flow = DumpedFlow(step.entries, site_of)
    for symptom, sink, name in _sinks(step, flow):
        event = flow.events[sink]
        found = explain(Fault(symptom, number, rank, event.output, name, events=flow.events, sink=sink))
        # A dump does not show whether a loss scaler is there to answer this.
        is_scalers = symptom == "gradient" and found.is_overflow and found.finding.phase == "backward"
        is_harmless = found.birth in _INTENDED or (found.birth is Birth.LOG_OF_ZERO and not event.output.stats.nan)
        if (symptom in ("output", "weight") and is_harmless) or (is_scalers and _has_float16(flow)):
            continue
        if found.origin is None:
            return Verdict(replace(found.finding, remedy=_RERUN), is_inherited=True)
        origin = flow.entries[found.origin]
        finding, is_call = found.finding, flow.events[found.origin].kind == "call"
        if is_call and origin.is_module:
            note = "the dump does not show the call inside this module"
            finding = replace(finding, exact=False, notes=[*finding.notes, note], remedy=_RERUN)
        elif flow.events[found.origin].kind == "data":
            what = f"an input arrived with {bad_values(flow.events[found.origin].output)}"
            finding = replace(finding, what=f"{what}: it was loaded so, or made by a call that the dump lacks")
        elif not is_call and number:
            finding = replace(finding, exact=False, remedy=f"it went bad before this step: {_RERUN}")
        return Verdict(finding, is_inherited=not is_call)
    return None


def _sinks(step: DumpedStep, flow: DumpedFlow) -> Iterator[tuple[Symptom, int, str | None]]:
    """The events that are a loss, a weight's gradient, a weight or an output, in the order in which they count."""
    if not flow.events:
        return
    calls = [(index, flow.entries[index], event) for index, event in enumerate(flow.events) if event.kind == "call"]
    loss, passes = loss_of(step.entries), without_update(step.entries)
    if loss:
        yield from (("loss", index, None) for index, _, event in calls if event.output is loss[1].operand)
    else:
        # This task keeps only the calls with a non-finite tensor, and nothing of where that goes.
        forward = [each for each in passes if each.direction == "forward" and each.outputs]
        last = {each.key for each in (forward if step.task == "overflow_check" else forward[-1:])}
        yield from (("output", index, None) for index, entry, _ in calls if entry.key in last)
    for index, entry, event in calls:
        if entry.direction == "parameters_grad":
            name = next(name for name, each in entry.parameters.items() if each.operand is event.output)
            yield "gradient", index, f"{entry.module}.{name}".lstrip(".")
    if not any(each.direction == "parameters_grad" for each in step.entries):
        for index, entry, event in calls:
            is_last = entry is passes[-1] or step.task == "overflow_check"
            if event.phase == "backward" and (is_last or canonical(entry.op).lower().startswith(_HAVE_WEIGHTS)):
                yield "gradient", index, "a weight"
    for index, entry, event in calls:
        if event.phase == "update" and entry.op.endswith("_") and not entry.op.endswith("__") and event.output.shape:
            yield "weight", index, f"of shape {list(event.output.shape)}"


def _has_float16(flow: DumpedFlow) -> bool:
    return any(event.phase == "backward" and event.output.dtype == "float16" for event in flow.events)


def _bad_saved_value(entry: Entry, step: int, rank: int) -> Finding | None:
    tensor = entry.outputs[0].operand
    if not tensor.stats.nan and (tensor.shape or not tensor.stats.nonfinite):
        return None
    phase = "backward" if entry.op.partition(".")[0].endswith("_grad") else "forward"
    what = f"{bad_values(tensor)} in {entry.op}, which the program saved"
    return make_finding(
        f"nonfinite-{phase}",
        step,
        rank,
        None,
        what=what,
        severity="error",
        phase=phase,
        remedy=_RERUN,
        exact=False,
        op=entry.op,
        notes=["the dump has no stacks"],
    )
