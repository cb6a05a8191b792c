"""Code actions: quick fixes, and silencing."""

from functools import cache, lru_cache, partial

from lsprotocol import types

from probe_lsp.analysis.fixes import remedies, silence
from probe_lsp.rules import RULES
from probe_lsp.server.diagnostics import diagnostics_of, spots_of
from probe_lsp.server.shown import Shown
from probe_lsp.source.project import Text
from probe_lsp.source.syntax import Edit, Syntax

# An editor asks for actions at each move of the cursor.
_syntax_of = lru_cache(maxsize=1)(Syntax)


def code_actions(shown: Shown, text: Text, first_line: int, last_line: int) -> list[types.CodeAction]:
    """Findings that share an expression and a remedy share its action."""
    actions: dict[tuple[str, tuple[Edit, ...]], types.CodeAction] = {}
    syntax = partial(_syntax_of, tuple(text.lines))
    # The rule's name goes into the user's code, and a trace may hold any text there.
    comment = cache(lambda rule, span: silence(rule, syntax(), span) if rule in RULES else None)
    for finding in shown.report.findings:
        spot = next(iter(spots_of(finding, shown)), None)
        if not spot or spot.text.name != text.name or not spot.is_intact:
            continue
        if spot.span.end.line < first_line or last_line < spot.span.start.line:
            continue
        fixes = remedies(finding, syntax(), spot.span)
        diagnostics = [each for uri, each in diagnostics_of(finding, shown) if uri == text.name]
        for fix in filter(None, [*fixes, comment(finding.rule, spot.span)]):
            edits = [types.TextEdit(shown.documents.range(text, span), new) for span, new in fix.edits]
            action = types.CodeAction(fix.title, types.CodeActionKind.QuickFix, diagnostics, fix in fixes[:1])
            action.edit = types.WorkspaceEdit(changes={text.name: edits})
            actions.setdefault((fix.title, tuple(fix.edits)), action)
    return list(actions.values())
