"""The statements that were edited between two runs, and which of them feed an expression."""

import ast
import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from probe_lsp.analysis.comparing.trails import Trail
from probe_lsp.source.edits import Edits, span_of
from probe_lsp.source.files import LEAST_LIKENESS, likeness
from probe_lsp.source.syntax import Syntax
from probe_lsp.trace.limits import LONGEST_NAME
from probe_lsp.trace.records import Location, Site

LONGEST_CHAIN_OF_NAMES = 4
_ONLY_TELL = ("print", "log", "info", "debug", "warning", "write", "add_scalar", "save")


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one, with the names that it may change and those that it reads."""

    location: Location
    form: str
    changes: frozenset[str]
    reads: frozenset[str]
    # False for one that only prints, logs or imports.
    matters: bool

    def covers(self, place: Location) -> bool:
        return self.location.line <= place.line <= self.location.end_line


class Edited:
    """Files go by the target's names. Without both snapshots nothing counts as edited."""

    def __init__(self, reference: Trail, target: Trail) -> None:
        self._reference, self._target = reference, target
        self._statements = cache(lambda file: _statements(file, target.lines_of(file) or []))
        self._old_statements = cache(self._read_old_statements)
        self.statements_in = cache(self._edited_statements)

    def is_edited(self, place: Location | None) -> bool:
        return place is not None and any(each.covers(place) for each in self.statements_in(place.file))

    def behind(self, place: Location, only_arguments: bool = False) -> list[Statement]:
        """The edited statements whose names lead into this one, nearest first."""
        edited = self.statements_in(place.file)
        statements = self._statements(place.file) if edited else []
        own = [each for each in statements if each.covers(place)]
        wanted = {name for each in own for name in each.reads}
        if only_arguments:
            wanted -= _callees(place)
        found: list[Statement] = []
        for _ in range(LONGEST_CHAIN_OF_NAMES):
            feeding = [each for each in statements if each.changes & wanted and each not in own and each not in found]
            found += feeding
            wanted = {name for each in feeding for name in each.reads}
        return [each for each in found if each in edited]

    def seedings(self) -> list[Statement]:
        files = _user_files(self._target)
        return [each for file in files for each in self.statements_in(file) if "seed" in each.form.lower()]

    def everywhere(self) -> list[Statement]:
        """In all files: the statements that are new or changed, and the places of those that are gone."""
        found: list[Statement] = []
        for file in _user_files(self._target):
            edited = [each for each in self.statements_in(file) if each.matters]
            gone = [each for each in self._gone_from(file) if not any(one.covers(each.location) for one in edited)]
            found += [each for each in (*edited, *gone) if each.matters]
        return found

    def carried_over(self, site: Site | None) -> Site | None:
        """Where a call of the reference's stands, or would stand, in the target's source."""
        place = site and site.user
        file = place and _counterpart(place.file, self._reference, self._target)
        old, new = place and self._reference.lines_of(place.file), file and self._target.lines_of(file)
        if not (site and place and file and old and new):
            return site
        start, end = Edits(old, new).follow(span_of(place)).span
        text = new[start.line].rstrip("\r\n")[:LONGEST_NAME]
        return Site(
            -1, Location(file, start.line + 1, start.column + 1, end.line + 1, end.column + 1, text), site.library
        )

    def _edited_statements(self, file: str) -> list[Statement]:
        known = {each.form for each in self._old_statements(file)}
        return [each for each in self._statements(file) if each.form not in known] if known else []

    def _gone_from(self, file: str) -> Iterator[Statement]:
        old = self._old_statements(file)
        kept = {each.form for each in self._statements(file)} if old else set()
        for each in old if kept else ():
            if each.form not in kept and (site := self.carried_over(Site(-1, each.location, None))) and site.user:
                yield each._replace(location=site.user)

    def _read_old_statements(self, file: str) -> list[Statement]:
        """None are needed of a file that is as it was."""
        theirs = _counterpart(file, self._target, self._reference)
        old, new = self._reference.lines_of(theirs) if theirs else None, self._target.lines_of(file)
        is_same = not old or not new or [*map(str.rstrip, old)] == [*map(str.rstrip, new)]
        return [] if is_same or not theirs or not old else _statements(theirs, old)


def _user_files(trail: Trail) -> list[str]:
    return list(dict.fromkeys(site.user.file for site in trail.sites.values() if site.user))


def _counterpart(file: str, trail: Trail, other: Trail) -> str | None:
    """The other run's file that is most like this one: a script may have been copied to try something out."""
    lines, files = trail.lines_of(file), _user_files(other)
    if file in files or not lines:
        return file
    scores = {each: likeness(lines, other.lines_of(each) or []) for each in files}
    alike = [each for each in files if scores[each] >= LEAST_LIKENESS]
    return max(alike, key=lambda each: (os.path.basename(each) == os.path.basename(file), scores[each]), default=None)


def _callees(place: Location) -> set[str]:
    """The names before the expression's first bracket."""
    return set(place.text[place.column - 1 :].partition("(")[0].split(".")) if "(" in place.text else set()


def _statements(file: str, lines: Sequence[str]) -> list[Statement]:
    syntax = Syntax([line.rstrip("\r\n") for line in lines])
    nodes = list(ast.walk(syntax.tree))
    unfollowed = {
        "self",
        *(each.asname or each.name.partition(".")[0] for each in nodes if isinstance(each, ast.alias)),
    }
    statements = []
    for node in nodes:
        if isinstance(node, ast.stmt) and (parts := _head(node)):
            start, end = syntax.span(node).start, syntax.span(parts[-1]).end
            text = syntax.lines[start.line][:LONGEST_NAME]
            place = Location(file, start.line + 1, start.column + 1, end.line + 1, end.column + 1, text)
            reads = frozenset(name for part in parts for name in _names(part)) - unfollowed
            changes = frozenset(_changed_by(node)) - unfollowed
            statements.append(Statement(place, " ".join(map(ast.dump, parts)), changes, reads, _matters(node)))
    return sorted(statements, key=lambda each: each.location.line)


def _head(node: ast.stmt) -> list[ast.expr | ast.stmt]:
    match node:
        case ast.For():
            return [node.target, node.iter]
        case ast.If() | ast.While():
            return [node.test]
        case ast.With():
            return [each.context_expr for each in node.items]
        case ast.FunctionDef():
            return [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    return [] if hasattr(node, "body") or isinstance(node, ast.Match) else [node]


def _changed_by(node: ast.stmt) -> Iterator[str]:
    match node:
        case ast.Assign():
            for target in node.targets:
                yield from _names(target.value if isinstance(target, ast.Subscript) else target)
        case ast.AugAssign() | ast.AnnAssign() | ast.For():
            yield from _names(node.target)
        case ast.FunctionDef():
            yield from (each.arg for each in (*node.args.args, *node.args.kwonlyargs))
        case ast.Expr() if _matters(node):
            yield from _names(node)


def _matters(node: ast.stmt) -> bool:
    match node:
        case ast.Expr(ast.Call(func)):
            return getattr(func, "attr", getattr(func, "id", "")) not in _ONLY_TELL
    return not isinstance(node, ast.Expr | ast.Pass | ast.Import | ast.ImportFrom | ast.Assert)


def _names(node: ast.AST) -> Iterator[str]:
    """Variables and attributes, but not the methods that are called."""
    called = {each.func for each in ast.walk(node) if isinstance(each, ast.Call)}
    for each in ast.walk(node):
        if isinstance(each, ast.Name):
            yield each.id
        elif isinstance(each, ast.Attribute) and each not in called:
            yield each.attr
