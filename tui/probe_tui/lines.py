"""Lines of styled text. Nothing here is ever read as markup, and all that is drawn is made printable."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from probe_lsp.analysis.phrases import library_place, number, short_place
from probe_lsp.analysis.text import printable
from probe_lsp.trace.records import Finding, GraphNode, Location, Site
from probe_lsp.trace.stats import Stats

# Some text, and its style in rich's words. The themes decide what the named colours look like.
Span = tuple[str, str]
Line = list[Span]
FAINT, BAD, ACCENT = "bright_black", "bold red", "blue"
# Each severity has a sign of its own, for terminals without colour.
SIGNS: dict[str, Span] = {"error": ("✖", BAD), "warning": ("▲", "bold yellow"), "info": ("●", "cyan")}
STATES = {"live": "bold green", "paused": "bold yellow", "died": BAD, "starting": "yellow", "unreadable": BAD}
LONGEST_TEXT = 2000
CELLS_OF_A_BAR = 40
_LINE_NUMBER = re.compile(r"(?<=\.py):[0-9]+$")


@lru_cache(maxsize=4096)
def clean(text: str) -> str:
    return printable(text[:LONGEST_TEXT])


@lru_cache(maxsize=4096)
def _width(text: str) -> int:
    return cell_len(clean(text))


def width_of(line: Line) -> int:
    return sum([_width(text) for text, _ in line])


def fit(line: Line, width: int, is_right: bool = False) -> Line:
    """Padded, or cut with an ellipsis. A place keeps its line number."""
    room = width - width_of(line)
    if room >= 0:
        return [(" " * room, ""), *line] if is_right else [*line, (" " * room, "")]
    kept, room = [], width - 1
    for text, style in line:
        if cell_len(text := clean(text)) > room:
            ending = found[0] if (found := _LINE_NUMBER.search(text)) and len(found[0]) < room else ""
            kept.append((set_cell_size(text, max(room - len(ending), 0)) + "…" * (width > 0) + ending, style))
            break
        kept.append((text, style))
        room -= cell_len(text)
    return kept


def spread(left: Line, right: Line, width: int, filler: Span = (" ", "")) -> Line:
    """At the two ends of a line. The right is left out if both do not fit."""
    if width_of(left) + width_of(right) >= width:
        right = []
    return [*left, (filler[0] * (width - width_of(left) - width_of(right)), filler[1]), *right]


def heading(title: Line, width: int, aside: Line | None = None) -> Line:
    rule = ("─", FAINT)
    return spread(
        [rule, (" ", ""), *title, (" ", "")], [(" ", ""), *aside, (" ", ""), rule] if aside else [], width, rule
    )


def joined(parts: Iterable[Line], between: Span = (" · ", FAINT)) -> Line:
    return [span for part in parts if part for span in (between, *part)][1:]


def strip_of(line: Line, width: int, base: Style) -> Strip:
    return Strip([Segment(clean(text), _style(base, style)) for text, style in fit(line, width) if text], width)


@lru_cache(maxsize=512)
def _style(base: Style, words: str) -> Style:
    return base + Style.parse(words)


def figure(value: float, style: str = "") -> Line:
    """In `analysis.browsing`'s terms: nothing for what is not known, and a warning for what was not finite."""
    return [] if math.isnan(value) else [("NaN/Inf", BAD) if math.isinf(value) else (number(value), style)]


def extent(stats: Stats) -> Line:
    counts = ((stats.nan, "NaN", BAD), (stats.posinf, "Inf", BAD), (stats.neginf, "-Inf", ""))
    bad = [[(name, style)] for count, name, style in counts if count > 0]
    finite = number(stats.min) if stats.min == stats.max else f"{number(stats.min)}…{number(stats.max)}"
    return joined([*bad, [] if math.isnan(stats.min) else [(finite, "")]], (" ", ""))


def progress(share: float) -> str:
    return f"{'█' * int(CELLS_OF_A_BAR * share):░<{CELLS_OF_A_BAR}} {share:.0%}"


def shape_of(node: GraphNode) -> str:
    return f"[{','.join(map(str, node.shape))}]"


def short_dtype(dtype: str) -> str:
    return dtype.replace("float", "f").replace("uint", "u").replace("int", "i").replace("complex", "c")


def place_of(site: Site | None) -> Location | None:
    """The innermost."""
    return (site.library or site.user) if site else None


def where(place: Location | None) -> Line:
    return [(short_place(place), ACCENT)] if place else []


def what_of(finding: Finding) -> str:
    """Without the library's line that it may begin with."""
    return finding.what.removeprefix(f"in {library_place(finding.library)}, " if finding.library else "")


def sign_of(finding: Finding | None) -> Span:
    return SIGNS[finding.severity] if finding else (" ", "")
