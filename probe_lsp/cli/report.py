"""`probe report`: a run's findings as text, JSON or SARIF."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from probe_lsp.analysis.report import Report, read_report
from probe_lsp.analysis.text import Printer, message, wants_colour
from probe_lsp.trace import layout
from probe_lsp.trace.records import SEVERITIES, Finding

THRESHOLD_FAILED = 2


def report(path: str, output_format: str, fail_on: str | None) -> int:
    result = read_report(layout.find_run(Path(path)))
    if output_format == "text":
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        print(Printer(result.directory, wants_colour(sys.stdout), result.processes > 1).report(result))
    else:
        from probe_lsp.cli.sarif import as_sarif

        print(json.dumps((as_json if output_format == "json" else as_sarif)(result), indent=2, allow_nan=False))
    failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1] if fail_on else ()
    return THRESHOLD_FAILED if any(finding.severity in failing for finding in result.findings) else 0


def as_json(result: Report) -> dict[str, Any]:
    return {
        "run": {"steps": result.steps, "deep_steps": result.deep_steps, "gaps": result.gaps, "ended": result.ended},
        "findings": [_finding_as_json(finding) for finding in result.findings],
    }


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    place = finding.location
    return {
        "id": finding.id,
        "rule": finding.rule,
        "severity": finding.severity,
        "message": message(finding),
        **{name: place and getattr(place, name) for name in ("file", "line", "column", "end_line", "end_column")},
        **{name: getattr(finding, name) for name in ("step", "last_step", "count", "rank", "module", "op", "phase")},
        "related": [
            {"file": each.location.file, "line": each.location.line, "message": each.message}
            for each in finding.related
        ],
        "exact": finding.exact,
        "rows": finding.rows,
        "inputs": [
            {"dtype": each.dtype, "shape": each.shape, **{k: _strict(v) for k, v in each.stats._asdict().items()}}
            for each in finding.inputs
        ],
        "tensors": finding.tensors,
    }


def _strict(number: float) -> float | str:
    return number if number - number == 0 else str(number)
