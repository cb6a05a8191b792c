"""A whole run: its processes' summaries merged, with one finding for one cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from probe_lsp.trace.records import SEVERITIES, Finding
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

    def showing(self, as_shown: Callable[[Finding], Finding | None]) -> Report:
        kept = sorted(filter(None, map(as_shown, self.findings)), key=_order)
        return dataclasses.replace(self, findings=kept, ignored=len(self.findings) - len(kept))


def merge(summaries: list[Summary]) -> Report:
    training_steps = max((summary.steps for summary in summaries), default=0)
    gaps = list(dict.fromkeys(gap for summary in summaries for gap in summary.gaps))
    return Report(
        steps=training_steps or max((summary.inference_steps for summary in summaries), default=0),
        inference=not training_steps,
        deep_steps=max((summary.deep_steps for summary in summaries), default=0),
        processes=len(summaries),
        ended=all(summary.ended for summary in summaries),
        gaps=gaps if summaries else ["no process ran a training step or a module's inference"],
        findings=_one_for_each_cause(finding for summary in summaries for finding in summary.findings.values()),
        directory=next((summary.header.directory for summary in summaries if summary.header), ""),
    )


def _one_for_each_cause(findings: Iterable[Finding]) -> list[Finding]:
    by_id: dict[str, Finding] = {}
    for finding in sorted(findings, key=_order):
        first = by_id.setdefault(finding.id, finding)
        by_id[first.id] = replace(
            first, last_step=max(first.last_step, finding.last_step), count=max(first.count, finding.count)
        )
    kept: list[Finding] = []
    for finding in by_id.values():
        if not any(_accounts_for(earlier, finding) for earlier in kept):
            kept.append(finding)
    return kept


def _order(finding: Finding) -> tuple[int, int, int, bool, int]:
    severity = SEVERITIES.index(finding.severity)
    return severity, finding.step, _PHASES.index(finding.phase), not finding.exact, finding.rank


def _accounts_for(earlier: Finding, later: Finding) -> bool:
    if earlier.severity != later.severity:
        are_nonfinite = earlier.rule.startswith("nonfinite") and later.rule.startswith("nonfinite")
        return are_nonfinite and (earlier.location, earlier.library) == (later.location, later.library)
    # A rank that only received bad gradients cannot find their origin.
    return not later.exact and earlier.rank != later.rank and earlier.step <= later.step <= earlier.last_step
