"""Following an expression from the text that ran to the text as it is now."""

import bisect
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from probe_lsp.trace.records import Location

# Comparing is quadratic at worst. A text with more items than this is first cut at those that it has only once.
MOST_COMPARED = 500
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S""")


class Point(NamedTuple):
    """A 0-based line and character."""

    line: int
    column: int


class Span(NamedTuple):
    start: Point
    end: Point


class Followed(NamedTuple):
    """Where an expression is now. If it was changed, the span is only the nearest that is left of it."""

    span: Span
    is_intact: bool


class _Token(NamedTuple):
    start: Point
    end: Point
    text: str


def split_lines(text: str) -> list[str]:
    """As Python and editors count lines, which `str.splitlines` does not."""
    return re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))


def span_of(location: Location) -> Span:
    return Span(Point(location.line - 1, location.column - 1), Point(location.end_line - 1, location.end_column - 1))


def text_of(span: Span, lines: Sequence[str]) -> str:
    covered = list(lines[span.start.line : span.end.line + 1]) or [""]
    covered[-1] = covered[-1][: span.end.column]
    return "\n".join(covered)[span.start.column :]


class Edits:
    """What is between tokens does not count, so neither does a formatter, an indent or a comment."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        self._old, self._new = old, new
        self._hunks: dict[tuple[int, int], tuple[list[_Token], list[_Token], dict[int, int]]] = {}

    @cached_property
    def _kept_lines(self) -> dict[int, int]:
        return _match([line.strip() for line in self._old], [line.strip() for line in self._new])

    @cached_property
    def _anchors(self) -> list[int]:
        """The kept lines that say something: a blank line or a bracket matches any other."""
        return [line for line in sorted(self._kept_lines) if any(map(str.isalnum, self._old[line]))]

    def follow(self, span: Span) -> Followed:
        start, end = span
        if not 0 <= start.line <= end.line < len(self._old) or min(start.column, end.column) < 0:
            return _whole_line(self._new, start.line)
        shift = self._kept_lines.get(start.line, -1) - start.line
        if all(self._kept_lines.get(line) == line + shift for line in range(start.line, end.line + 1)):
            return Followed(Span(self._shifted(start), self._shifted(end)), True)
        return self._follow_tokens(span)

    def _shifted(self, point: Point) -> Point:
        line = self._kept_lines[point.line]
        return Point(line, max(0, point.column + _indent(self._new[line]) - _indent(self._old[point.line])))

    def _follow_tokens(self, span: Span) -> Followed:
        anchors, kept = self._anchors, self._kept_lines
        before, after = bisect.bisect_left(anchors, span.start.line), bisect.bisect_right(anchors, span.end.line)
        first = anchors[before - 1] + 1 if before else 0
        last = anchors[after] if after < len(anchors) else len(self._old)
        new_first, new_last = kept[first - 1] + 1 if before else 0, kept.get(last, len(self._new))
        if (first, last) not in self._hunks:
            old, new = _tokens(self._old, range(first, last)), _tokens(self._new, range(new_first, new_last))
            self._hunks[first, last] = old, new, _match([each.text for each in old], [each.text for each in new])
        old, new, matches = self._hunks[first, last]
        own = range(*(bisect.bisect_left(old, point, key=lambda token: token.start) for point in span))
        wanted = [old[index].text for index in own]
        found = [matches[index] for index in own if index in matches]
        # A bracket may have been paired with its neighbour, so the whole is looked for around any part of it.
        for start in dict.fromkeys(matches[index] - index + own[0] for index in own if index in matches):
            if whole := _span_if_equal(new, start, wanted):
                return Followed(whole, True)
        if wanted and (moved := self._find_moved(wanted, span.start.line)):
            return Followed(moved, True)
        if any(new[index].text.isidentifier() for index in found):
            return Followed(Span(new[found[0]].start, new[found[-1]].end), False)
        return _whole_line(self._new, min(new_first + span.start.line - first, new_last))

    def _find_moved(self, wanted: list[str], line: int) -> Span | None:
        """An expression whose line was cut and pasted, if there is no doubt where to."""
        tokens, starts = self._added_tokens
        found = filter(None, (_span_if_equal(tokens, start, wanted) for start in starts.get(wanted[0], ())))
        old = self._old[line].strip()
        alike = [each for each in found if _is_alike(old, self._new[each.start.line].strip())]
        return alike[0] if len(alike) == 1 else None

    @cached_property
    def _added_tokens(self) -> tuple[list[_Token], dict[str, list[int]]]:
        """Those of the lines that are not in the old text's place, and where each occurs."""
        taken = {self._kept_lines[line] for line in self._anchors}
        tokens = _tokens(self._new, [line for line in range(len(self._new)) if line not in taken])
        starts: dict[str, list[int]] = {}
        for index, token in enumerate(tokens):
            starts.setdefault(token.text, []).append(index)
        return tokens, starts


def follow_line(location: Location, lines: Sequence[str]) -> Followed:
    """Without a snapshot, as in an imported dump, there is only the text of the expression's first line to go by."""
    wanted, number = location.text.strip(), location.line - 1
    alike = [each for each, line in enumerate(lines) if wanted in line and line.lstrip().startswith(wanted)]
    found = min(alike, key=lambda each: abs(each - number), default=None)
    if found is None or not wanted:
        return _whole_line(lines, number)._replace(is_intact=not wanted)
    shift = lines[found].index(wanted) - location.text.index(wanted)
    end = location.end_column - 1 if location.end_line == location.line else len(location.text)
    return Followed(Span(*(Point(found, max(0, column + shift)) for column in (location.column - 1, end))), True)


def _whole_line(lines: Sequence[str], number: int) -> Followed:
    number = max(0, min(number, len(lines) - 1))
    line = lines[number] if lines else ""
    return Followed(Span(Point(number, _indent(line)), Point(number, len(line))), False)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _span_if_equal(tokens: list[_Token], start: int, wanted: list[str]) -> Span | None:
    end = start + len(wanted)
    if start < 0 or [each.text for each in tokens[start:end]] != wanted:
        return None
    # `a / b` is no longer there in `a / b.clamp_min(eps)`, as `f(b)` is in `f(b).sum()`.
    for after in tokens[end : end + 1]:
        is_continued = after.text == "." or (after.text in "([" and after.start == tokens[end - 1].end)
        if is_continued and _has_an_outer_operator(wanted):
            return None
    return Span(tokens[start].start, tokens[end - 1].end)


def _has_an_outer_operator(tokens: list[str]) -> bool:
    depths = accumulate((each in "([{") - (each in ")]}") for each in tokens)
    return any(each in "+-*/%@" and not depth for each, depth in zip(tokens, depths, strict=True))


def _is_alike(one: str, other: str) -> bool:
    return SequenceMatcher(None, one, other).quick_ratio() > 0.75


def _tokens(lines: Sequence[str], numbers: Iterable[int]) -> list[_Token]:
    tokens: list[_Token] = []
    for number in numbers:
        for match in _TOKEN.finditer(lines[number]):
            text = match[0]
            # Formatters add trailing commas, and choose the quotes.
            if text in ")]}" and tokens and tokens[-1].text == ",":
                tokens.pop()
            if text[0] not in "#\\":
                tokens.append(_Token(Point(number, match.start()), Point(number, match.end()), text.replace("'", '"')))
    return tokens


def _match(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """For each item that was kept, its new index."""
    if max(len(old), len(new)) <= MOST_COMPARED:
        return _match_stretch(old, new)
    kept = dict(_landmarks(old, new))
    for (a, b), (next_a, next_b) in pairwise([(-1, -1), *kept.items(), (len(old), len(new))]):
        if next_a > a + 1 and next_b > b + 1:
            stretch = _match_stretch(old[a + 1 : next_a], new[b + 1 : next_b])
            kept |= {a + 1 + before: b + 1 + now for before, now in stretch.items()}
    return kept


def _landmarks(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The most items that each side has once and that have kept their order, by their two indexes."""
    in_old, in_new, places = Counter(old), Counter(new), {item: index for index, item in enumerate(new)}
    # For each length, the chain of that length that ends earliest: its last pair, and the rest of it.
    chains: list[Any] = []
    for index, item in enumerate(old):
        if in_old[item] == in_new[item] == 1:
            length = bisect.bisect_left(chains, places[item], key=lambda chain: chain[1])
            chains[length : length + 1] = [(index, places[item], chains[length - 1] if length else None)]
    pairs, chain = [], chains[-1] if chains else None
    while chain:
        pairs.append(chain[:2])
        chain = chain[2]
    return pairs[::-1]


def _match_stretch(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    shorter = min(len(old), len(new))
    head = next((index for index in range(shorter) if old[index] != new[index]), shorter)
    tail = next((index for index in range(shorter - head) if old[-1 - index] != new[-1 - index]), shorter - head)
    blocks = [(0, 0, head), (len(old) - tail, len(new) - tail, tail)]
    old_middle, new_middle = old[head : len(old) - tail], new[head : len(new) - tail]
    if 0 < len(old_middle) * len(new_middle) <= 4 * MOST_COMPARED**2:
        matcher = SequenceMatcher(None, old_middle, new_middle, autojunk=len(new_middle) > MOST_COMPARED)
        blocks += [(head + a, head + b, size) for a, b, size in matcher.get_matching_blocks()]
    return {a + offset: b + offset for a, b, size in blocks for offset in range(size)}
