"""What the project says about findings: ignored rules, ignore comments and severities."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from probe_lsp.settings import Settings
from probe_lsp.source.comments import ignores
from probe_lsp.trace.records import Finding, Location

LinesAt = Callable[[Location], Sequence[str]]


def as_the_project_wants(finding: Finding, settings: Settings, lines_at: LinesAt) -> Finding | None:
    """None if it is silenced. `lines_at` gives the lines that an expression covers."""
    places = filter(None, (finding.location, finding.library))
    if finding.rule in settings.ignore or any(ignores(finding.rule, lines_at(place)) for place in places):
        return None
    return replace(finding, severity=settings.severity.get(finding.rule, finding.severity))
