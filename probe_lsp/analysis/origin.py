"""Following non-finite values back to where they were born."""

import math
from enum import IntEnum
from typing import NamedTuple

from probe_lsp.analysis import operators
from probe_lsp.analysis.evidence import Event


class Birth(IntEnum):
    """How a value became non-finite. Where flows meet, the lower is the likelier culprit."""

    COMPUTED = 0
    STORED = 1
    # The log of 0 is a fault as often as it is a way to build a mask.
    LOG_OF_ZERO = 2
    DATA = 3
    UNINITIALISED = 4
    CONSTANT_NAN = 5
    MASK = 6


class Origin(NamedTuple):
    birth: Birth
    event: int


def trace_origins(events: list[Event]) -> tuple[list[Origin], list[int | None]]:
    """For each event its origin, and the event before it on the way from there."""
    origins: list[Origin] = []
    previous: list[int | None] = []
    for index, event in enumerate(events):
        carriers = [each for each in event.arguments if each.source is not None and each.operand]
        nan_carriers = [each for each in carriers if each.operand and each.operand.stats.nan]
        makes_nan = bool(event.output.stats.nan)
        sources = [each.source for each in (nan_carriers if makes_nan and nan_carriers else carriers)]
        candidates: list[tuple[Origin, int | None]] = [(origins[each], each) for each in sources if each is not None]
        if event.fresh or not candidates:
            candidates.append((Origin(_birth(event), index), None))
        origin, before = min(candidates, key=lambda candidate: candidate[0])
        if makes_nan and not nan_carriers and _was_meant(origin.birth, event) and before is not None:
            origin, before = Origin(Birth.COMPUTED, index), None
        origins.append(origin)
        previous.append(before)
    return origins, previous


def path_to(sink: int, previous: list[int | None]) -> list[int]:
    """The events from the origin to `sink`."""
    path = [sink]
    while (before := previous[path[-1]]) is not None:
        path.append(before)
    return path[::-1]


def _was_meant(birth: Birth, event: Event) -> bool:
    """Whether the infinity that this call turned into NaN was a mask, which puts the blame on the call."""
    return birth is Birth.MASK or (birth is Birth.LOG_OF_ZERO and operators.canonical(event.op) in operators.SOFTMAXES)


def _birth(event: Event) -> Birth:
    stats = event.output.stats
    name = operators.canonical(event.op)
    if event.kind != "call":
        only_zeros_and_minus_inf = not stats.nan and not stats.posinf and not stats.peak > 0
        if only_zeros_and_minus_inf or (event.kind == "buffer" and not stats.nan):
            return Birth.MASK
        return Birth.DATA if event.kind == "data" else Birth.STORED
    if name in operators.UNINITIALISED:
        return Birth.UNINITIALISED
    literals = [each.number for each in event.arguments if each.number is not None and not math.isfinite(each.number)]
    # An infinity as a bound or as a norm's order does not end up in the output.
    if name in operators.FACTORIES or (literals and name not in ("norm", "clamp")):
        if not stats.nan:
            return Birth.MASK
        if name in operators.FACTORIES or any(map(math.isnan, literals)):
            return Birth.CONSTANT_NAN
    if name in operators.LOGARITHMS and not stats.nan:
        return Birth.LOG_OF_ZERO
    return Birth.COMPUTED
