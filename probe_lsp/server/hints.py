"""Inlay hints: what each traced line produced."""

import math

from lsprotocol import types

from probe_lsp.analysis.digest import digest
from probe_lsp.analysis.history import Frame, Result
from probe_lsp.analysis.phrases import count, number
from probe_lsp.analysis.text import printable
from probe_lsp.server.diagnostics import spots_of
from probe_lsp.server.shown import Shown
from probe_lsp.source.edits import Point
from probe_lsp.source.project import Text
from probe_lsp.trace.records import Location

LONGEST_LABEL = 80


def inlay_hints(shown: Shown, text: Text, first_line: int, last_line: int) -> list[types.InlayHint]:
    on_line: dict[int, list[tuple[Frame, Location]]] = {}
    for place, span in shown.traced_expressions(text):
        if first_line <= span.end.line <= last_line and shown.history and (frame := shown.history.latest(place)):
            on_line.setdefault(span.end.line, []).append((frame, place))
    spots = (spot for finding in shown.report.findings for spot in spots_of(finding, shown))
    blamed_lines = {spot.span.end.line for spot in spots if spot.text.name == text.name}
    hints = []
    for line, candidates in sorted(on_line.items()):
        # The line's result is whatever it evaluated last.
        frame, place = max(candidates, key=lambda each: (each[0].deep.step, each[0].layout.results[each[1]][-1]))
        position = shown.documents.position(text, Point(line, len(text.lines[line])))
        when = f"in step {frame.deep.step}"
        # Beside a squiggle, the numbers of another step would seem to contradict it.
        label = f"→ {_label(frame.results_at(place))}" + f" {when}" * (line in blamed_lines)
        hints.append(types.InlayHint(position, label, tooltip=f"What this line produced {when}", padding_left=True))
    return hints


def _label(results: list[Result]) -> str:
    whole = digest(results)
    stats, parts = whole.value, [whole.kind]
    if stats.min == stats.max:
        parts.append(f"= {number(stats.min)}")
    elif not math.isnan(stats.min):
        parts.append(f"{number(stats.min)}…{number(stats.max)}")
    parts += [f"{count(bad)} {name}" for bad, name in ((stats.nan, "NaN"), (stats.inf, "Inf")) if bad > 0]
    if len(results) > 1:
        parts.append(f"({len(results)} calls)")
    return printable(" ".join(parts))[:LONGEST_LABEL]
