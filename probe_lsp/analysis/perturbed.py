"""What perturbation showed at a site or in a module, in words, for any front end."""

from collections.abc import Collection, Iterable

from probe_lsp.analysis.phrases import number, plural
from probe_lsp.analysis.precision import share
from probe_lsp.trace.records import Perturbed, PerturbedCall


def latest(records: Iterable[Perturbed]) -> list[Perturbed]:
    """Each mode's newest step. A step with several backward passes has a record for each."""
    by_mode: dict[str, list[Perturbed]] = {}
    for record in records:
        earlier = by_mode.get(record.mode)
        by_mode[record.mode] = [*earlier, record] if earlier and earlier[0].step == record.step else [record]
    return [record for each in by_mode.values() for record in each]


def at_sites(records: Iterable[Perturbed], sites: Collection[int]) -> list[str]:
    """A line for each mode, phase and layout, about the worst of the calls at these sites."""
    groups: dict[tuple[str, int, str, str], list[PerturbedCall]] = {}
    for record in latest(records):
        for call in record.calls:
            if call.site in sites:
                groups.setdefault((record.mode, record.step, call.phase, call.variant), []).append(call)
    return [f"{mode}, step {step}: {_describe(mode, calls)}" for (mode, step, _, _), calls in groups.items()]


def in_module(records: Iterable[Perturbed], path: str) -> list[str]:
    """A line for each mode: the error of the module's output for the shadow, and else that of its worst call."""
    lines = []
    for record in latest(records):
        if (error := record.modules.get(path)) is not None:
            what = "its output is off by" if record.mode == "shadow" else "its calls change by at most"
            lines.append(f"{record.mode}, step {record.step}: {what} {share(error)}")
    return lines


def _describe(mode: str, calls: list[PerturbedCall]) -> str:
    worst, count = max(calls, key=lambda call: call.error), sum(call.calls for call in calls)
    subject = worst.op if worst.phase == "forward" else f"the gradient of {worst.op}"
    change = f"changes by {share(worst.error)}" if worst.error else "does not change"
    if mode == "shadow":
        given = f"its inputs by {share(worst.input_error)}" if worst.input_error else "with exact inputs"
        text = f"is off by {share(worst.error)}, {given}" if worst.error else "is exact"
        if worst.bits_lost >= 1:
            text += f"; {plural(worst.bits_lost, 'bit')} of {worst.dtype} lost"
    elif mode == "layout":
        text = f"{change} with {worst.variant.replace('_', '-')} inputs"
        if own := sum(call.own_seconds for call in calls):
            text += f", and takes {number(sum(call.seconds for call in calls) / own)} times as long"
    else:
        text = f"{change} when its input changes by {share(worst.input_error)}" if worst.input_error else change
    return f"{subject} {text}" + (f" (the worst of {count:,} calls)" if count > 1 else "")
