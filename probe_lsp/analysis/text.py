"""Findings and reports as text, for a terminal or a log."""

import os
import unicodedata
from typing import TextIO

from probe_lsp.analysis.phrases import describe, library_place, plural
from probe_lsp.analysis.report import Report
from probe_lsp.analysis.repro_offer import may_have_repro
from probe_lsp.trace.records import SEVERITIES, Finding, Location

MOST_ROWS_SHOWN = 8
_STYLES = {"error": "1;31", "warning": "1;33", "info": "1;36", "strong": "1", "faint": "2"}


def message(finding: Finding) -> str:
    """What, why and the way out, for front ends that show one string."""
    return "\n".join([finding.what, *_details(finding), f"help: {finding.remedy}"])


def _details(finding: Finding) -> list[str]:
    details = []
    if finding.inputs:
        details.append(f"input{'s' * (len(finding.inputs) > 1)}: {'; '.join(map(describe, finding.inputs))}")
    if finding.rows:
        shown = ", ".join(map(str, finding.rows[:MOST_ROWS_SHOWN]))
        more = f" and {len(finding.rows) - MOST_ROWS_SHOWN} more" if len(finding.rows) > MOST_ROWS_SHOWN else ""
        details.append(f"batch row{'s' * (len(finding.rows) > 1)}: {shown}{more}")
    return details + finding.notes


def tally(findings: list[Finding]) -> str:
    """Such as "1 error, 2 notes"."""
    counts = [(sum(finding.severity == each for finding in findings), each) for each in SEVERITIES]
    return ", ".join(plural(count, name.replace("info", "note")) for count, name in counts if count)


def printable(text: str) -> str:
    """Control and format characters spelled out, so that a name cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Printer:
    def __init__(self, directory: str, colour: bool, show_ranks: bool) -> None:
        self._directory, self._colour, self._show_ranks = directory, colour, show_ranks

    def report(self, report: Report) -> str:
        return "\n\n".join([*map(self.finding, report.findings), self.totals(report)])

    def finding(self, finding: Finding) -> str:
        lines = [self.headline(finding)]
        if finding.location and finding.library:
            lines += self._excerpt(finding.location, finding.severity, "")
            lines.append(self._styled(f"      in {library_place(finding.library)}", "faint"))
        place = finding.library or finding.location
        what = finding.what.removeprefix(f"in {library_place(finding.library)}, " if finding.library else "")
        lines += self._excerpt(place, finding.severity, what) if place and place.text else [f"      {printable(what)}"]
        lines += [f"      {printable(detail)}" for detail in _details(finding)]
        lines.append(f"      {self._styled('help:', 'strong')} {printable(finding.remedy)}")
        if finding.tensors and may_have_repro(finding):
            lines.append(self._styled(f"      to see it in a standalone script: probe repro {finding.id}", "faint"))
        return "\n".join(lines)

    def headline(self, finding: Finding) -> str:
        when = f"step {finding.step}"
        if finding.count > 1:
            when += f" (seen in {finding.count:,} steps, last in {finding.last_step})"
        module = f"module {finding.module}" if finding.module and finding.module[0].isdigit() else finding.module
        context = [when, f"rank {finding.rank}" if self._show_ranks else None, module]
        place = finding.location
        where = f" {self._short(place.file)}:{place.line}:{place.column}" if place else ""
        label = self._styled(f"{finding.severity}[{finding.rule}]", finding.severity)
        return f"{label}{self._styled(where, 'strong')}  {printable(', '.join(filter(None, context)))}"

    def totals(self, report: Report) -> str:
        watched = plural(report.steps, "inference call" if report.inference else "step")
        if report.earlier_calls:
            watched += f" and {plural(report.earlier_calls, 'earlier inference call')}"
        watched += f" ({report.deep_steps:,} deep)"
        if report.processes > 1:
            watched += f" on {plural(report.processes, 'process')}"
        lines = [f"{self._styled(tally(report.findings) or 'no findings', 'strong')} in {watched}"]
        if report.ignored:
            lines[0] += f"; {report.ignored:,} ignored"
        if not report.ended:
            lines[0] += "; the run is still going, or was killed"
        return "\n".join(lines + [f"  not watched: {printable(gap)}" for gap in report.gaps])

    def _excerpt(self, place: Location, severity: str, label: str) -> list[str]:
        if not place.text:
            return []
        end = place.end_column - 1 if place.end_line == place.line else len(place.text)
        before, marked = (printable(part.expandtabs(4)) for part in (place.text[: place.column - 1], place.text[:end]))
        carets = "^" * max(1, _width(marked) - _width(before))
        gutter = self._styled("      │", "faint")
        return [
            f"{self._styled(f'{place.line:5} │', 'faint')} {printable(place.text.expandtabs(4))}",
            f"{gutter} {' ' * _width(before)}{self._styled(f'{carets} {label}'.rstrip(), severity)}",
        ]

    def _short(self, file: str) -> str:
        return file.removeprefix(self._directory + os.sep) if self._directory else file

    def _styled(self, text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{printable(text)}\x1b[0m" if self._colour else printable(text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
