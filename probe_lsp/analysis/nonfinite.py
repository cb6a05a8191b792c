"""The nonfinite-* rules: a fault's evidence, worded as a finding."""

from typing import NamedTuple

from probe_lsp.analysis import operators
from probe_lsp.analysis.evidence import Event, Fault
from probe_lsp.analysis.findings import make_finding
from probe_lsp.analysis.origin import Birth, path_to, trace_origins
from probe_lsp.analysis.phrases import bad_values, plural, short_place
from probe_lsp.analysis.reasons import reason_for
from probe_lsp.analysis.update_reasons import reason_for_update
from probe_lsp.trace.records import Finding, Location, Phase, Related, Severity, Site

MOST_PLACES_ON_A_PATH = 6
MOST_INPUTS = 4


class Explanation(NamedTuple):
    finding: Finding
    birth: Birth | None = None
    origin: int | None = None
    is_overflow: bool = False


def explain(fault: Fault) -> Explanation:
    if fault.sink is None:
        return Explanation(_explain_update(fault) if fault.update else _explain_unlocated(fault))
    origins, previous = trace_origins(fault.events)
    birth, origin = origins[fault.sink]
    if fault.events[origin].is_opaque:
        fault.site, fault.module = fault.events[origin].site, fault.events[origin].module
        return Explanation(_explain_unlocated(fault))
    path = [fault.events[index] for index in path_to(fault.sink, previous)]
    finding = explain_path(path, birth, fault, "error", f"reached {_victim(fault)}")
    return Explanation(finding, birth, origin, path[0].kind == "call" and reason_for(path[0]).is_overflow)


def explain_path(path: list[Event], birth: Birth, fault: Fault, severity: Severity, fate: str) -> Finding:
    """`path` runs from the origin onwards, and `fate` says where it ends."""
    origin = path[0]
    is_update = fault.symptom in ("weight", "state", "buffer") or origin.phase == "update"
    # Values that were already there are shown where they are first computed with.
    at = origin
    if origin.kind != "call":
        calls = [event for event in path if event.kind == "call" and event.site]
        computing = (event for event in calls if not operators.only_moves(event.op))
        at = next(computing if origin.kind == "data" else iter(calls), calls[-1] if calls else origin)
    phase: Phase = "update" if is_update else origin.phase
    rule = "nonfinite-input" if origin.kind == "data" and not is_update else f"nonfinite-{phase}"
    what, remedy = _what_and_remedy(origin, birth)
    if fault.symptom == "gradient" and origin.phase == "forward" and birth is not Birth.STORED:
        remedy += "; masking the result afterwards hides it from the loss, but not from the gradient"

    site = at.site or fault.site
    if origin.kind in ("parameter", "buffer") and origin.site and origin.site.user:
        site = origin.site
    places = _places(path, site)
    through = f" through {_abridge([short_place(place) for place in places])}" if places else ""
    is_weights = fault.symptom in ("weight", "state")
    # On the loss's own line, that it reached the loss goes without saying.
    is_plain_to_see = not places and fate == "reached the loss"
    in_batch = next((event for event in path if event.rows), None)
    # Values that are born outside the batch, as in a weight or a covariance, go on to reach every row of it.
    is_everywhere = (
        in_batch is not None and in_batch is not origin and len(in_batch.rows or ()) == in_batch.output.shape[0]
    )
    rows = in_batch.rows if in_batch and not is_everywhere and birth is not Birth.STORED and not is_weights else None
    arguments = origin.arguments if origin.forward_arguments is None else origin.forward_arguments
    return make_finding(
        rule,
        fault.step,
        fault.rank,
        site,
        severity=severity,
        phase=phase,
        what=what,
        remedy=remedy,
        module=at.module,
        op=operators.canonical(at.op),
        notes=fault.notes if is_plain_to_see else [f"{fate}{through}", *fault.notes],
        inputs=[each.operand for each in arguments if each.operand][:MOST_INPUTS] or [origin.output],
        rows=rows or [],
        related=[Related(place, "the non-finite values pass through here") for place in _ends(places)],
    )


def _what_and_remedy(origin: Event, birth: Birth) -> tuple[str, str]:
    values, name = bad_values(origin.output), operators.canonical(origin.op)
    if origin.kind == "data":
        return (
            f"an input arrived with {values}: it was loaded so, or computed before the last two steps",
            "clean or mask these values where the data is loaded or prepared",
        )
    if origin.kind != "call":
        return (
            f"{origin.kind} {origin.op} held {values} before it was used",
            "initialise it (torch.empty does not), and check any checkpoint that it was loaded from",
        )
    if birth is Birth.UNINITIALISED:
        return f"{name} left uninitialised memory that held {values}", "write every element before use, or use zeros"
    if birth in (Birth.MASK, Birth.CONSTANT_NAN):
        return (
            f"{name} put in {values} as a constant, and nothing took it out again",
            "leave these positions out of the result, or use a finite value such as torch.finfo(x.dtype).min",
        )
    reason = reason_for(origin)
    subject = name if origin.forward_arguments is None else f"the gradient of {name}"
    if name == "to" and origin.forward_arguments is None:
        subject = f"the cast to {origin.output.dtype}"
    return f"{subject} made {values}: {reason.why}", reason.remedy


def _victim(fault: Fault) -> str:
    victim = {
        "loss": "the loss",
        "output": "the output",
        "gradient": f"the gradient of {fault.name}",
        "weight": f"weight {fault.name}",
        "state": f"optimizer state {fault.name}",
        "buffer": f"buffer {fault.name}",
        "crash": f"the check that raised {fault.name}",
    }[fault.symptom]
    # A model that was never called has no names for its weights yet.
    victim = victim.replace("weight a tensor", "a weight")
    return f"{victim} and {plural(fault.others, 'other')}" if fault.others else victim


def _explain_update(fault: Fault) -> Finding:
    assert fault.update and fault.tensor
    reason = reason_for_update(fault.update, fault.tensor.dtype)
    return make_finding(
        "nonfinite-update",
        fault.step,
        fault.rank,
        fault.site,
        severity="error",
        phase="update",
        what=f"{fault.update.optimizer} made {bad_values(fault.tensor)} in {_victim(fault)}: {reason.why}",
        remedy=reason.remedy,
        module=fault.module,
        op=f"{fault.update.optimizer}.step",
        notes=fault.notes,
        inputs=[fault.update.gradient] if fault.update.gradient else [],
    )


def _explain_unlocated(fault: Fault) -> Finding:
    phases: dict[str, Phase] = {"loss": "forward", "output": "forward", "crash": "forward", "gradient": "backward"}
    phase = phases.get(fault.symptom, "update")
    values = bad_values(fault.tensor) if fault.tensor else "NaN or Inf"
    where = "on the way back to or through this call" if phase == "backward" else "in or before this call"
    return make_finding(
        f"nonfinite-{phase}",
        fault.step,
        fault.rank,
        fault.site,
        severity="error",
        phase=phase,
        what=f"{values} in {_victim(fault)}, born {where}",
        remedy="run again with --deep always to get the exact expression",
        module=fault.module,
        exact=False,
        notes=[*filter(None, [fault.obstacle]), *fault.notes],
    )


def _places(path: list[Event], start: Site | None) -> list[Location]:
    """The lines that the values pass after the one that is blamed, each once."""
    sites = [event.site for event in path if event.site and event.kind == "call"]
    if start in sites:
        sites = sites[sites.index(start) :]
    places = [site.library or site.user for site in filter(None, [start, *sites])]
    unique = list({(place.file, place.line): place for place in places if place}.values())
    return unique[1:]


def _ends(places: list[Location]) -> list[Location]:
    half = MOST_PLACES_ON_A_PATH // 2
    return places if len(places) <= 2 * half else places[:half] + places[-half:]


def _abridge(names: list[str]) -> str:
    half = MOST_PLACES_ON_A_PATH // 2
    return ", ".join(names if len(names) <= 2 * half else [*names[:half], "…", *names[-half:]])
