"""A whole run: its processes' summaries merged, with one finding for one cause."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from probe_lsp.trace.records import SEVERITIES, Finding, Location, Severity
from probe_lsp.trace.summary import Summary

_PHASES = ("forward", "backward", "update")


@dataclasses.dataclass(frozen=True)
class Report:
    steps: int
    inference: bool
    deep_steps: int
    processes: int
    ended: bool
    gaps: list[str]
    findings: list[Finding]
    # Where the program ran, to show its files by their short names.
    directory: str
    # How many findings the project silences.
    ignored: int = 0
    # Calls of a model before the training began, which may have been deep too.
    earlier_calls: int = 0

    def showing(self, as_shown: Callable[[Finding], Finding | None]) -> Report:
        kept = sorted(filter(None, map(as_shown, self.findings)), key=_order)
        return dataclasses.replace(self, findings=kept, ignored=len(self.findings) - len(kept))


def merge(summaries: list[Summary]) -> Report:
    training_steps = max((summary.steps for summary in summaries), default=0)
    calls = max((summary.inference_steps for summary in summaries), default=0)
    gaps = list(dict.fromkeys(gap for summary in summaries for gap in summary.gaps))
    return Report(
        steps=training_steps or calls,
        inference=not training_steps,
        deep_steps=max((summary.deep_steps for summary in summaries), default=0),
        processes=len(summaries),
        ended=all(summary.ended for summary in summaries),
        gaps=gaps if summaries else ["no process ran a training step or a module's inference"],
        findings=_one_for_each_cause(finding for summary in summaries for finding in summary.findings.values()),
        directory=next((summary.header.directory for summary in summaries if summary.header), ""),
        earlier_calls=calls if training_steps else 0,
    )


def _one_for_each_cause(findings: Iterable[Finding]) -> list[Finding]:
    by_id: dict[str, Finding] = {}
    for finding in sorted(findings, key=_order):
        first = by_id.setdefault(finding.id, finding)
        by_id[first.id] = replace(
            first, last_step=max(first.last_step, finding.last_step), count=max(first.count, finding.count)
        )
    return list(_without_consequences(by_id.values()))


def _without_consequences(findings: Iterable[Finding]) -> Iterator[Finding]:
    """They come by severity, and then by step."""
    severities: dict[tuple[Location | None, Location | None], Severity] = {}
    # For each severity, the last step that each rank's findings reach so far.
    reaches: dict[Severity, dict[int, int]] = {severity: {} for severity in SEVERITIES}
    for finding in findings:
        place, reach = (finding.location, finding.library), reaches[finding.severity]
        is_nonfinite = finding.rule.startswith("nonfinite")
        if is_nonfinite and severities.get(place, finding.severity) != finding.severity:
            continue
        # A rank that only received bad gradients cannot find their origin.
        if not finding.exact and any(rank != finding.rank and finding.step <= last for rank, last in reach.items()):
            continue
        if is_nonfinite:
            severities[place] = finding.severity
        reach[finding.rank] = max(reach.get(finding.rank, finding.last_step), finding.last_step)
        yield finding


def _order(finding: Finding) -> tuple[int, int, int, bool, int]:
    severity = SEVERITIES.index(finding.severity)
    return severity, finding.step, _PHASES.index(finding.phase), not finding.exact, finding.rank
