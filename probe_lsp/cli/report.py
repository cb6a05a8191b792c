"""`probe report`: a run's findings as text, JSON or SARIF."""

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from probe_lsp.analysis.report import Report
from probe_lsp.analysis.text import Printer, message, wants_colour
from probe_lsp.cli.arguments import add_run_path, chosen_run
from probe_lsp.cli.progress import open_run
from probe_lsp.trace.records import SEVERITIES, Finding
lazy from probe_lsp.cli.sarif import as_sarif

THRESHOLD_FAILED = 2


def add_arguments(parser: ArgumentParser) -> None:
    add_run_path(parser)
    parser.add_argument("--format", choices=("text", "json", "sarif"), default="text")
    add_fail_on(parser, "exit with 2 on a finding this severe or worse")


def add_fail_on(parser: ArgumentParser, help: str) -> None:
    parser.add_argument("--fail-on", choices=("error", "warning"), help=help)


def main(args: Namespace) -> int:
    result = open_run(chosen_run(args.path)).report()
    if args.format == "text":
        print(Printer(result.directory, wants_colour(sys.stdout), result.processes > 1).report(result))
    else:
        print(json.dumps((as_json if args.format == "json" else as_sarif)(result), indent=2, allow_nan=False))
    return THRESHOLD_FAILED if args.fail_on and fails(result.findings, args.fail_on) else 0


def fails(findings: list[Finding], threshold: str) -> bool:
    return any(SEVERITIES.index(finding.severity) <= SEVERITIES.index(threshold) for finding in findings)


def as_json(result: Report) -> dict[str, Any]:
    return {
        "run": {
            "steps": result.steps,
            "deep_steps": result.deep_steps,
            "gaps": result.gaps,
            "ended": result.ended,
            "ignored": result.ignored,
        },
        "findings": [finding_as_json(finding) for finding in result.findings],
    }


def finding_as_json(finding: Finding) -> dict[str, Any]:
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
            {"dtype": each.dtype, "shape": each.shape, **{k: strict(v) for k, v in each.stats._asdict().items()}}
            for each in finding.inputs
        ],
        "tensors": finding.tensors,
    }


def strict(number: float) -> float | str:
    return number if number - number == 0 else str(number)
