"""Findings as squiggles."""

from collections.abc import Iterator

from lsprotocol import types

from probe_lsp.analysis.text import message, printable
from probe_lsp.server.shown import Shown
from probe_lsp.source.project import Spot
from probe_lsp.trace.records import Finding, Related

_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "info": types.DiagnosticSeverity.Information,
}
CHANGED = "This expression has changed since the run; run again to check it."


def spots_of(finding: Finding, shown: Shown) -> list[Spot]:
    """The user's expression, and the library's if the fault is inside one."""
    return list(filter(None, map(shown.project.spot, filter(None, (finding.location, finding.library)))))


def diagnostics_by_uri(shown: Shown) -> dict[str, list[types.Diagnostic]]:
    found: dict[str, list[types.Diagnostic]] = {}
    for finding in shown.report.findings:
        for uri, diagnostic in diagnostics_of(finding, shown):
            found.setdefault(uri, []).append(diagnostic)
    return found


def diagnostics_of(finding: Finding, shown: Shown) -> Iterator[tuple[str, types.Diagnostic]]:
    spots = spots_of(finding, shown)
    is_stale = not all(spot.is_intact for spot in spots)
    related = finding.related
    if finding.location and finding.library:
        related = [*related[:1], Related(finding.location, "called from here"), *related[1:]]
    for spot in spots:
        own = shown.documents.location(spot)
        others = ((shown.project.location_of(each.location), each.message) for each in related)
        diagnostic = types.Diagnostic(
            own.range,
            f"{CHANGED}\n{printable(finding.what)}" if is_stale else full_message(finding, shown),
            types.DiagnosticSeverity.Hint if is_stale else _SEVERITIES[finding.severity],
            code=printable(finding.rule),
            source="probe",
            related_information=[
                types.DiagnosticRelatedInformation(place, printable(text))
                for place, text in others
                if place and place != own
            ],
            data={"finding": finding.id},
        )
        yield own.uri, diagnostic


def full_message(finding: Finding, shown: Shown) -> str:
    """Without the count, which would redraw the diagnostic for as long as a run goes on failing."""
    rank = f"rank {finding.rank}" if shown.report.processes > 1 else None
    what, *rest = message(finding).split("\n")
    when = ", ".join(filter(None, [f"step {finding.step}", rank, finding.module]))
    return "\n".join(map(printable, [f"{what} ({when})", *rest]))
