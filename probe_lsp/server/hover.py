"""The hover: an expression's statistics, forward and backward, and their course over the run."""

import math
import re

from lsprotocol import types

from probe_lsp.analysis.digest import NOT_FINITE, Digest, bits_of_headroom, digest, sparkline
from probe_lsp.analysis.history import Frame, History
from probe_lsp.analysis.phrases import count, number, plural
from probe_lsp.analysis.reasons import LARGEST
from probe_lsp.analysis.text import printable
from probe_lsp.server.shown import Shown
from probe_lsp.source.edits import Point
from probe_lsp.source.project import Text
from probe_lsp.trace.records import Location
from probe_lsp.trace.stats import Stats

# A line in a loop may run thousands of times a step. Its course is drawn from so many of them, evenly spread.
MOST_CALLS_IN_A_COURSE = 64


def hover(shown: Shown, text: Text, point: Point) -> types.Hover | None:
    history = shown.history
    around = [(place, span) for place, span in shown.traced_expressions(text) if span.start <= point < span.end]
    innermost_first = sorted(around, key=lambda each: (each[1].end, -each[1].start.line, -each[1].start.column))
    for place, span in innermost_first:
        if history and (markdown := _markdown(history, place)):
            content = types.MarkupContent(types.MarkupKind.Markdown, markdown)
            return types.Hover(content, shown.documents.range(text, span))
    return None


def code(text: str) -> str:
    """A code span, in which Markdown takes nothing for markup, a link or an icon."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _markdown(history: History, place: Location) -> str:
    frame = history.latest(place)
    perturbations = "  \n".join(map(code, history.perturbations_at(place)))
    return "\n\n".join(filter(None, [frame and _statistics(history, frame, place), perturbations]))


def _statistics(history: History, frame: Frame, place: Location) -> str:
    results = frame.results_at(place)
    whole = digest(results)
    modules = list(dict.fromkeys(each.node.module for each in results if each.node.module))
    context = [f"step {frame.deep.step}", *([plural(len(results), "call")] if len(results) > 1 else [])]
    if modules:
        context.append(f"in {code(modules[0])}" + (f" and {len(modules) - 1} more" if len(modules) > 1 else ""))
    title = f"**probe** {code(results[-1].op or '?')} → {code(whole.kind)} · {', '.join(context)}"
    return "\n\n".join(filter(None, [title, _table(whole), _courses(history, place), _headroom(whole)]))


def _table(whole: Digest) -> str:
    """In a code block, since few editors draw Markdown's tables."""
    measured = {"value": whole.value, "gradient": whole.gradient}
    rows = [[name, *_cells(stats, whole.elements)] for name, stats in measured.items() if not math.isnan(stats.nan)]
    columns = zip(["", "min", "max", "mean", "norm", "zeros", "NaN", "Inf"], *rows, strict=True)
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns if any(column[1:])]
    return "\n".join(["```text", *map("  ".join, zip(*padded, strict=True)), "```"]) if rows else ""


def _cells(stats: Stats, elements: int) -> list[str]:
    zeros = f"{number(100 * stats.zero / max(elements, 1))}%" if stats.zero >= 1 else count(stats.zero)
    counts = [zeros if stats.zero else "", *(count(each) if each else "" for each in (stats.nan, stats.inf))]
    return ["" if math.isnan(each) else number(each) for each in stats[:4]] + counts


def _courses(history: History, place: Location) -> str:
    samples = []
    for frame in history.frames:
        if rows := frame.layout.results.get(place):
            spread = rows[:: math.ceil(len(rows) / MOST_CALLS_IN_A_COURSE)]
            samples.append((frame.deep.step, [frame.result(row) for row in spread]))
    values = [(step, _peak([each.value for each in results])) for step, results in samples]
    gradients = [(step, _peak([each.gradient for each in results])) for step, results in samples]
    return "  \n".join(filter(None, [_course("value", values), _course("gradient", gradients)]))


def _peak(rows: list[Stats]) -> float | None:
    """NaN if there was a NaN, and None if there was no finite value to measure."""
    if any(row.nan > 0 for row in rows):
        return math.nan
    return max((row.peak for row in rows if not math.isnan(row.min)), default=None)


def _course(name: str, samples: list[tuple[int, float | None]]) -> str:
    steps, peaks = [step for step, peak in samples if peak is not None], [p for _, p in samples if p is not None]
    if len(peaks) < 2:
        return ""
    first, last = ("NaN" if math.isnan(peak) else number(peak) for peak in (peaks[0], peaks[-1]))
    line = sparkline(peaks)
    legend = f" ({NOT_FINITE} is NaN)" if NOT_FINITE in line else ""
    return f"`{line}` largest {name}, {first} in step {steps[0]} to {last} in step {steps[-1]}{legend}"


def _headroom(whole: Digest) -> str:
    bits = bits_of_headroom(whole.value.peak, whole.dtype)
    if bits is None:
        return ""
    share = whole.value.peak / LARGEST[whole.dtype]
    detail = f"; the largest value is {number(100 * share)}% of its maximum" if share > 1e-3 else ""
    return f"Headroom in {whole.dtype}: {number(bits)} bits{detail}"
