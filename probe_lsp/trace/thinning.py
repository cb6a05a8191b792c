"""Making room in a finished segment by dropping routine statistics."""

import bisect
from collections.abc import Collection

import msgspec

from probe_lsp.trace.records import Deep, Finding, Graph, Omitted, Perturbed, Record, Repeat, Step, omission_of

STEPS_KEPT_AROUND_A_FINDING = 16
KEEP_ONE_IN = 4


def thin(records: list[Record], findings: Collection[Finding], keep_one_in: int = KEEP_ONE_IN) -> list[Record]:
    """Keep a share of the routine steps; repeated often enough, none. The summary of the records is unchanged."""
    marks = sorted(finding.step for finding in findings)
    seen = {Step: 0, Deep: 0, Perturbed: 0}
    kept: list[Record] = []
    dropped: list[Record] = []
    for record in records:
        if isinstance(record, Step | Deep | Perturbed):
            if not _is_near(record.number if isinstance(record, Step) else record.step, marks):
                seen[type(record)] += 1
                if seen[type(record)] % keep_one_in:
                    dropped.append(record)
                    continue
        elif isinstance(record, Omitted):
            dropped.append(record)
            continue
        kept.append(record)
    graphs_in_use = {record.graph for record in kept if isinstance(record, Deep)}
    kept = [record for record in kept if not isinstance(record, Graph) or record.id in graphs_in_use]
    return [*_fold_repeats(kept), omission_of(dropped)]


def _is_near(step: int, marks: list[int]) -> bool:
    position = bisect.bisect_left(marks, step - STEPS_KEPT_AROUND_A_FINDING)
    return position < len(marks) and marks[position] <= step + STEPS_KEPT_AROUND_A_FINDING


def _fold_repeats(records: list[Record]) -> list[Record]:
    repeats: dict[str, Repeat] = {}
    for record in records:
        if isinstance(record, Repeat):
            earlier = repeats.get(record.finding)
            times = record.times + (earlier.times if earlier else 0)
            repeats[record.finding] = msgspec.structs.replace(record, times=times)
    return [*(record for record in records if not isinstance(record, Repeat)), *repeats.values()]
