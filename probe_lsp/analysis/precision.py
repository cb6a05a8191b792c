"""The precision-* rules: a confirmed suspect, or a kernel that disagrees with itself, worded as a finding."""

import math
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from probe_lsp.analysis.findings import make_finding
from probe_lsp.analysis.phrases import number, short_place
from probe_lsp.analysis.precision_trail import Link, Suspect, spoiled_bits
from probe_lsp.analysis.precision_verdict import Cause, Effects, Inspection
from probe_lsp.analysis.reasons import LARGEST
from probe_lsp.trace.records import Finding, Location, Operand, Phase, Related, Severity, Site

_REMEDIES = {
    "cancellation": "subtract the common part first (as var does with the mean), use expm1 or a fused function, "
    "or compute these lines in a wider dtype",
    "underflow": "compute this in float32, or in log space, or scale the values up first",
    "overflow": "compute this in float32 or bfloat16, or scale the values down first",
    "cast": "keep these values in a wider dtype, outside autocast, and cast only the final result",
    "accumulation": "keep the sum in float32 or float64; for log(1 + x) use log1p",
    "ill-conditioned": "regularise or rescale its input, use a stabler formula, or compute it in a wider dtype",
    "kernel": "test it with `probe check`, and use another implementation until it is repaired",
    "nondeterministic": "look for uninitialised memory or a race; for torch's own kernels, "
    "call torch.use_deterministic_algorithms(True)",
}
_SCALE_THE_LOSS = "scale the loss with torch.amp.GradScaler, or train in bfloat16"


class Disagreement(NamedTuple):
    """One call gave another result under a mode that should have changed next to nothing."""

    mode: str
    variant: str
    site: int
    module: str
    op: str
    phase: Phase
    error: float
    sensitivity: float
    inputs: list[Operand]


def share(error: float) -> str:
    """A relative error: "37%", "0.2%", "3e-07", or "12 times its size"."""
    if error >= 10:
        return f"{number(error)} times its size" if error < 1e6 else "over a million times its size"
    return f"{error:.0%}" if error >= 0.095 else f"{100 * error:.2g}%" if error >= 1e-4 else f"{error:.1g}"


def explain_suspect(
    suspect: Suspect,
    cause: Cause,
    seen: Inspection,
    effects: Effects,
    severity: Severity,
    sites: Mapping[int, Site],
    step: int,
    rank: int,
) -> Finding:
    link, worst = cause.link, suspect.worst
    here, there = _place(sites[link.site]), _place(sites[worst.site])
    bits = suspect.bits
    lost = spoiled_bits(worst.error, bits)
    spoiled = "its result" if link.number == worst.number else _subject(worst)
    if link.number != worst.number and there and here and short_place(there) != short_place(here):
        spoiled += f" at {short_place(there)}"
    bits_lost = f"all {bits}" if round(lost) == bits else f"{lost:.0f} of {bits}"
    what = f"{_what(suspect, cause, seen)}: {spoiled} is off by {share(worst.error)}, with {bits_lost} bits lost"

    others = [(worst, f"the result here is off by {share(worst.error)}")]
    if cause.rule in ("cancellation", "ill-conditioned"):
        others.append((suspect.source, f"the error comes from this rounding to {suspect.source.dtype}"))
    places = {_place(sites[each.site]): message for each, message in others}
    remedy = _REMEDIES[cause.rule]
    if link.phase == "backward":
        remedy = _SCALE_THE_LOSS if cause.rule == "underflow" and link.dtype == "float16" else remedy
    elif cause.rule not in ("kernel", "nondeterministic"):
        remedy += _fix_option(suspect, cause, sites)
    return make_finding(
        f"precision-{cause.rule}",
        step,
        rank,
        sites[link.site],
        severity=severity,
        phase=link.phase,
        what=what,
        remedy=remedy,
        module=link.module or None,
        op=link.op,
        notes=[_consequences(effects)],
        inputs=seen.inputs.get(link.number, []),
        related=[Related(place, message) for place, message in places.items() if place and place != here],
    )


def explain_disagreement(found: Disagreement, severity: Severity, site: Site, step: int, rank: int) -> Finding:
    rule = "nondeterministic" if found.mode == "no_change" else "kernel"
    circumstance = {
        "no_change": "when it is called again with the same inputs",
        "layout": f"when the same inputs are {found.variant.replace('_', '-')}",
        "to_cpu": "on the CPU, in float32 or wider",
        "improve_precision": "in the next wider dtype",
    }[found.mode]
    subject = found.op if found.phase == "forward" else f"the gradient of {found.op}"
    remedy = "make the inputs contiguous before this call, or repair the kernel" if found.mode == "layout" else None
    return make_finding(
        f"precision-{rule}",
        step,
        rank,
        site,
        severity=severity,
        phase=found.phase,
        what=f"{subject} gives a result that differs by {share(found.error)} {circumstance}",
        remedy=remedy or _REMEDIES[rule],
        module=found.module or None,
        op=found.op,
        notes=[f"rounding its inputs changes it by {share(found.sensitivity)}"] if rule == "kernel" else [],
        inputs=found.inputs,
    )


def explain_wrong_integers(cast: Link, wrong: float, back: Site, site: Site, step: int, rank: int) -> Finding:
    there = _place(back)
    return make_finding(
        "precision-cast",
        step,
        rank,
        site,
        severity="warning",
        phase=cast.phase,
        what=f"{_subject(cast)} keeps whole numbers only up to {2**cast.bits:,}: "
        f"{share(wrong)} of them are other numbers when they become integers again",
        remedy="keep indices, ids and counts in an integer dtype",
        module=cast.module or None,
        op=cast.op,
        related=[Related(there, "they become integers again here")] if there and there != _place(site) else [],
    )


def _subject(link: Link) -> str:
    if link.phase == "backward":
        return "a gradient"
    return f"the cast to {link.dtype}" if link.op in ("to", "copy") else link.op


def _what(suspect: Suspect, cause: Cause, seen: Inspection) -> str:
    link = cause.link
    subject = _subject(link) if link.phase == "forward" else "the backward pass here"
    match cause.rule:
        case "cancellation":
            return f"{subject} cancels nearly equal numbers, which were rounded to {suspect.source.dtype}"
        case "underflow":
            assert seen.underflow
            return f"{subject} makes {share(seen.underflow[1])} of its values too small for {link.dtype}"
        case "overflow":
            return f"{subject} goes beyond {link.dtype}'s {number(LARGEST.get(link.dtype, math.inf))}, unnoticed"
        case "cast":
            before, after = seen.distinct.get(link.number, (0, 0))
            if after < before:
                return f"{subject} leaves {after:,} of {before:,} distinct values"
            return f"{subject} keeps only {link.bits} bits" if link.narrows else f"{subject} rounds to {link.dtype}"
        case "accumulation":
            return f"{subject} rounds small terms away in {link.dtype}"
        case "ill-conditioned":
            return f"{subject} magnifies rounding errors {number(link.gain)} times"
        case "nondeterministic":
            return f"{subject} differs by {share(seen.rerun_error)} between two calls with the same inputs"
    return f"{subject} is wrong, or unstable, in {link.dtype}, for inputs that float64 has no trouble with"


def _consequences(effects: Effects) -> str:
    changes = [f"the output of module {effects.module_path} by {share(effects.module)}"] if effects.module_path else []
    changes.append(f"{'the result' if effects.gradient is None else 'the loss'} by {share(effects.result)}")
    if effects.gradient:
        changes.append(f"the gradient of {effects.weight} by {share(effects.gradient)}")
    *others, last = changes
    return f"this alone changes {', '.join(others)}{' and ' * bool(others)}{last}"


def _fix_option(suspect: Suspect, cause: Cause, sites: Mapping[int, Site]) -> str:
    """What to compute in float64 so that no value is rounded between the cause and the spoiled results."""
    links = [each for each in (*suspect.path, *suspect.spoiled) if each.number >= cause.link.number]
    if cause.rule in ("cancellation", "ill-conditioned"):
        links += [each for each in suspect.path if each.module == cause.link.module]
    places = [_place(sites[each.site]) for each in links]
    modules, files = {each.module for each in links}, {each and each.file for each in places}
    if len(files) == 1 and places[0]:
        lines = [each.line for each in places if each]
        pattern = short_place(places[0]).rpartition(":")[0] + f":{min(lines)}-{max(lines)}"
        if max(lines) - min(lines) < 20 and "," not in pattern:
            return f". To try that out: --fix {shlex.quote(pattern.removesuffix(f'-{min(lines)}'))}"
    return f". To try that out: --fix {shlex.quote(min(modules))}" if len(modules) == 1 and min(modules) else ""


def _place(site: Site) -> Location | None:
    return site.library or site.user
