"""A report as SARIF 2.1.0, for code scanning."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from probe_lsp import __version__
from probe_lsp.analysis.report import Report
from probe_lsp.analysis.text import message
from probe_lsp.rules import RULES
from probe_lsp.trace.records import Finding, Location

_LEVELS = {"error": "error", "warning": "warning", "info": "note"}


def as_sarif(report: Report) -> dict[str, Any]:
    rules = [{"id": rule, "shortDescription": {"text": text}} for rule, text in RULES.items()]
    gaps = [{"level": "warning", "message": _message(f"not watched: {gap}")} for gap in report.gaps]
    run = {
        "tool": {"driver": {"name": "probe", "version": __version__, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": gaps}],
        "results": [_result(finding, report.directory) for finding in report.findings],
        "properties": {"steps": report.steps, "deepSteps": report.deep_steps},
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _result(finding: Finding, directory: str) -> dict[str, Any]:
    place = finding.location or finding.library
    return {
        "ruleId": finding.rule,
        "level": _LEVELS[finding.severity],
        "message": _message(message(finding)),
        "locations": [_location(place, directory)] if place else [],
        "relatedLocations": [
            {"id": number, "message": _message(each.message), **_location(each.location, directory)}
            for number, each in enumerate(finding.related)
        ],
        "occurrenceCount": finding.count,
        "partialFingerprints": {"probe/v1": finding.id},
        "properties": {"step": finding.step, "rank": finding.rank, "module": finding.module, "op": finding.op},
    }


def _message(text: str) -> dict[str, str]:
    # SARIF reads [text](target) as a link.
    return {"text": text.replace("](", "\\](")}


def _location(place: Location, directory: str) -> dict[str, Any]:
    path = Path(place.file)
    if directory and path.is_relative_to(directory):
        path = path.relative_to(directory)
    region = {
        "startLine": place.line,
        "startColumn": place.column,
        "endLine": place.end_line,
        "endColumn": place.end_column,
    }
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix())
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}
