"""Wrapped text, source code and findings, as lines."""

import io
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.syntax import Syntax
from rich.text import Text
from rich.theme import Theme

from probe_lsp.analysis.phrases import library_place
from probe_lsp.analysis.repro_offer import may_have_repro
from probe_lsp.analysis.run import Run
from probe_lsp.analysis.text import Printer, message
from probe_lsp.trace.records import Finding, Location
from probe_tui.lines import ACCENT, FAINT, SIGNS, Line, clean, heading, joined, what_of, where, width_of

MOST_LINES_OF_AN_EXPRESSION = 6
GUTTER = 9
_MARKDOWN = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})
_CONSOLE = Console(file=io.StringIO(), highlight=False, markup=False, emoji=False, force_terminal=True, theme=_MARKDOWN)


def rendered(content: RenderableType, width: int) -> list[Line]:
    lines = _CONSOLE.render_lines(content, _CONSOLE.options.update_width(max(width, 8)), pad=False)
    return [[(each.text, str(each.style or "")) for each in line] for line in lines]


def wrapped(line: Line, width: int, lead: Line | None = None) -> list[Line]:
    """With a margin, in which the first line has the lead."""
    lead = lead or [(" ", "")]
    margin = width_of(lead)
    lines = rendered(Text.assemble(*((clean(text), style) for text, style in line)), width - margin - 1)
    return [[*(lead if number == 0 else [(" " * margin, "")]), *each] for number, each in enumerate(lines)]


def paragraphs(texts: Sequence[str], width: int) -> list[Line]:
    """For a view that has nothing else to show. The first is its title."""
    styled = ((text, "" if number else "bold") for number, text in enumerate(texts))
    return [line for span in styled for line in [[], *wrapped([span], min(width, 100), [("  ", "")])]]


@lru_cache(maxsize=256)
def highlighted(code: str) -> Line:
    text = Syntax("", "python", theme="ansi_light", background_color="default").highlight(code)
    text.style = ""
    return [(each.text, str(each.style or "")) for each in text.render(_CONSOLE) if each.text != "\n"]


def excerpt(run: Run, place: Location, width: int, around: int = 0, style: str = ACCENT) -> list[Line]:
    """The source as it ran, with the expression underlined."""
    snapshot = run.snapshot_of(place.file) or ()
    last = min(max(place.end_line, place.line), place.line + MOST_LINES_OF_AN_EXPRESSION - 1)
    numbers = range(max(place.line - around, 1), min(last + around, len(snapshot)) + 1)
    source = {number: snapshot[number - 1] for number in numbers} if place.line in numbers else {place.line: place.text}
    if not source[place.line].strip():
        return []

    def shown(text: str) -> str:
        return clean(text.expandtabs(4))

    text = source[place.line]
    end = place.end_column - 1 if place.end_line == place.line else len(text)
    start, end = (cell_len(shown(text[: max(each, 0)])) for each in (place.column - 1, end))
    indent = min(len(each) - len(each.lstrip()) for each in map(shown, source.values()) if each.strip())
    lines: list[Line] = []
    for number, text in source.items():
        # The expression matters more than what stands before it.
        shift = max(start, indent) if number == place.line and end - indent > width - GUTTER else indent
        code = highlighted(shown(text)[shift:]) if place.line <= number <= last else [(shown(text)[shift:], FAINT)]
        lines.append([(f"{number:6} {'…' if shift > indent else '│'} ", FAINT), *code])
        if number == place.line:
            start = max(start, shift)
            lines.append([("│ ".rjust(GUTTER), FAINT), (" " * (start - shift) + "^" * max(end - start, 1), style)])
    return lines


def finding_lines(run: Run, finding: Finding, width: int, around: int, has_ranks: bool) -> list[Line]:
    style, directory = SIGNS[finding.severity][1], run.header.directory if run.header else ""
    headline = Printer(directory, colour=False, show_ranks=has_ranks).headline(finding)
    label, _, rest = headline.partition(" ")
    lines = wrapped([(label, style), (" " + rest, "bold")], width)
    if finding.location:
        lines += excerpt(run, finding.location, width, 0 if finding.library else around, style)
    if finding.library:
        lines += [
            [(f" in {library_place(finding.library)}", FAINT)],
            *excerpt(run, finding.library, width, around, style),
        ]
    lines += wrapped([(what_of(finding), style)], width)
    _, *details, _ = message(replace(finding, what="", remedy="")).split("\n")
    lines += [line for each in details for line in wrapped([(each, "")], width, [(" · ", FAINT)])]
    lines += wrapped([(finding.remedy, "")], width, [(" help: ", "bold green")])
    if may_have_repro(finding):
        lines.append([("       w writes a standalone script that shows it", FAINT)])
    return lines + _path(finding, width)


def _path(finding: Finding, width: int) -> list[Line]:
    if not finding.related:
        return []
    is_path = finding.rule.startswith("nonfinite")
    lines = [[], heading([("From the origin on" if is_path else "Related lines", "bold")], width)]
    origin = (finding.library or finding.location) if is_path else None
    stops = [(origin, "the origin", SIGNS[finding.severity])] if origin else []
    onward = ("↓" if is_path else "·", FAINT)
    stops += [(each.location, each.message, onward) for each in finding.related if each.location != origin]
    for place, note, sign in stops:
        lines += wrapped(joined([where(place), [(note, "")]], ("  ", "")), width, [(" ", ""), sign, (" ", "")])
        if code := place.text.strip():
            lines.append([("     ", ""), *highlighted(clean(code))])
    return lines
