"""A text's syntax tree, with positions in characters, and edits that are made from it."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from probe_lsp.source.edits import Point, Span

# Operands that bind tighter than a method call.
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
_MAGIC = re.compile(r"^(\s*)[%!].*")


class Edit(NamedTuple):
    span: Span
    text: str


def insertion(point: Point, text: str) -> Edit:
    return Edit(Span(point, point), text)


class Syntax:
    """Empty for a text that does not parse."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.lines = lines
        self.tree = _parse(lines) or _parse([_MAGIC.sub(r"\1pass", line) for line in lines]) or ast.Module([], [])

    def span(self, node: ast.expr | ast.stmt) -> Span:
        end = self._point(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return Span(self._point(node.lineno, node.col_offset), end)

    def around(self, span: Span) -> Iterator[ast.expr | ast.stmt]:
        """The statements and expressions that contain a span, outermost first."""
        near = (each for each in self.tree.body if _first_line(each) <= span.start.line < (each.end_lineno or 0))
        for node in chain.from_iterable(map(ast.walk, near)):
            if isinstance(node, ast.expr | ast.stmt) and node.lineno <= span.start.line + 1 <= (node.end_lineno or 0):
                own = self.span(node)
                if own.start <= span.start and span.end <= own.end:
                    yield node

    def call_method(self, node: ast.expr, call: str) -> list[Edit]:
        start, end = self.span(node)
        if isinstance(node, _ATOMS):
            return [insertion(end, f".{call}")]
        before, after = self.lines[start.line][: start.column], self.lines[end.line][end.column :]
        if re.search(r"(?<![\w)\]])\($", before) and after.startswith(")"):
            return [insertion(Point(end.line, end.column + 1), f".{call}")]
        return [insertion(start, "("), insertion(end, f").{call}")]

    def set_keyword(self, call: ast.Call, name: str, value: str) -> list[Edit]:
        if given := next((each for each in call.keywords if each.arg == name), None):
            return [Edit(self.span(given.value), value)]
        arguments = [*call.args, *(each.value for each in call.keywords)]
        line, column = self.span(call).end
        # Before the closing bracket, since the last argument may be in brackets of its own.
        before = "\n".join([*self.lines[call.lineno - 1 : line], self.lines[line][: column - 1]]).rstrip()
        separator = ", " if arguments and not before.endswith(",") else ""
        return [insertion(Point(line, column - 1), f"{separator}{name}={value}")]

    def is_changed_by(self, edits: Sequence[Edit]) -> bool:
        before, after = self._before_and_after(edits)
        return ast.dump(Syntax(before).tree) != ast.dump(Syntax(after).tree)

    def is_broken_by(self, edits: Sequence[Edit]) -> bool:
        return not Syntax(self._before_and_after(edits)[1]).tree.body

    def _before_and_after(self, edits: Sequence[Edit]) -> tuple[Sequence[str], Sequence[str]]:
        """Only the outermost statements that the edits touch, since a long file takes long to parse."""
        cuts = [_first_line(each) for each in self.tree.body if not each.col_offset]
        first, last = min(each.span.start.line for each in edits), max(each.span.end.line for each in edits)
        start = max((cut for cut in cuts if cut <= first), default=0)
        end = min((cut for cut in cuts if cut > last), default=len(self.lines))
        return self.lines[start:end], applied(edits, self.lines[:end])[start:]

    def _point(self, line: int, utf8_bytes: int) -> Point:
        return Point(line - 1, len(self.lines[line - 1].encode(errors="replace")[:utf8_bytes].decode(errors="ignore")))


def applied(edits: Sequence[Edit], lines: Sequence[str]) -> list[str]:
    """Insertions at one point come in the order given."""
    lines = list(lines)
    for (start, end), text in sorted(edits, key=lambda edit: edit.span)[::-1]:
        joined = lines[start.line][: start.column] + text + lines[end.line][end.column :]
        lines[start.line : end.line + 1] = joined.split("\n")
    return lines


def _first_line(statement: ast.stmt) -> int:
    return min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ()))) - 1


def _parse(lines: Sequence[str]) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse("\n".join(lines))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None
