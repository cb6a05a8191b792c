"""The answers to the `probe/...` requests, from which an editor builds its side view."""

from pathlib import Path
from typing import Any

from probe_lsp.analysis.phrases import number
from probe_lsp.analysis.report import Report
from probe_lsp.analysis.run import Run
from probe_lsp.analysis.text import printable
from probe_lsp.server.diagnostics import full_message, spots_of
from probe_lsp.server.follower import Follower
from probe_lsp.server.shown import Shown
from probe_lsp.trace.records import SEVERITIES

MOST_RUNS = 50
Json = dict[str, Any]


def describe_run(path: Path, run: Run | None, report: Report, follower: Follower) -> Json:
    """`run` is None if it cannot be read."""
    header, last_step = (run.header, run.last_step) if run else (None, None)
    counts = [sum(finding.severity == each for finding in report.findings) for each in SEVERITIES]
    return {
        "path": str(path),
        "name": path.name,
        "program": printable(header.program) if header else "" if run else "(unreadable)",
        # JSON has no NaN.
        "started": header.started if header and 0 < header.started < 1e11 else None,
        "state": run.state if run else "ended",
        "step": last_step.number if last_step else report.steps - 1 if report.steps else None,
        "processes": report.processes,
        **dict(zip(("errors", "warnings", "notes"), counts, strict=True)),
        "gaps": list(map(printable, report.gaps)) if report.processes else [],
        "shown": path == follower.wanted,
        "pinned": path == follower.pinned,
    }


def runs(follower: Follower) -> list[Json]:
    paths = follower.runs[:MOST_RUNS]
    follower.listed = {path: known for path, known in follower.listed.items() if path in paths}
    return [describe_run(path, *follower.look_at(path), follower) for path in paths]


def findings(shown: Shown) -> list[Json]:
    described = []
    for finding in shown.report.findings:
        spots = spots_of(finding, shown)
        related = ((printable(each.message), shown.project.location_of(each.location)) for each in finding.related)
        described.append(
            {
                **{name: getattr(finding, name) for name in ("id", "severity", "step", "count", "rank")},
                "rule": printable(finding.rule),
                "title": printable(finding.what),
                "message": full_message(finding, shown),
                "module": finding.module and printable(finding.module),
                "stale": not all(spot.is_intact for spot in spots),
                "location": shown.documents.location(spots[0]) if spots else None,
                "related": [{"message": message, "location": place} for message, place in related if place],
            }
        )
    return described


def modules(shown: Shown, parent: str | None) -> list[Json]:
    tree = shown.module_tree()
    if tree is None:
        return []
    return [
        {
            "id": module.id,
            "name": printable(module.name),
            "className": printable(module.class_name),
            "calls": tree.calls(module),
            "gradientNorm": None if (norm := tree.gradient_norm([module])) is None else number(norm),
            "severity": next((finding.severity for finding in tree.findings([module])), None),
            "hasChildren": bool(module.children),
            "location": shown.project.location_of(module.built_at or module.defined_at),
        }
        for module in tree.children(parent)
    ]
