"""Code lenses on module classes: calls, gradient norm and findings."""

from lsprotocol import types

from probe_lsp.analysis.modules import Module, ModuleTree
from probe_lsp.analysis.phrases import number, plural
from probe_lsp.analysis.text import tally
from probe_lsp.server.diagnostics import spots_of
from probe_lsp.server.shown import Shown
from probe_lsp.source.project import Text
from probe_lsp.trace.records import Location

REVEAL = "probe.reveal"


def code_lenses(shown: Shown, text: Text) -> list[types.CodeLens]:
    tree = shown.module_tree()
    if tree is None:
        return []
    instances: dict[Location, list[Module]] = {}
    for module in tree:
        if module.defined_at:
            instances.setdefault(module.defined_at, []).append(module)
    lenses = []
    for place, modules in instances.items():
        spot = shown.project.spot(place)
        if not spot or spot.text.name != text.name or modules[0].class_name not in text.lines[spot.span.start.line]:
            continue
        where = shown.documents.range(text, spot.span)
        if summary := _summary(tree, modules):
            lenses.append(types.CodeLens(where, types.Command(summary, "")))
        findings = tree.findings(modules)
        if worst := next((spot for finding in findings for spot in spots_of(finding, shown)), None):
            target = shown.documents.location(worst)
            lenses.append(types.CodeLens(where, types.Command(tally(findings), REVEAL, arguments=[target])))
    return sorted(lenses, key=lambda lens: lens.range.start.line)


def _summary(tree: ModuleTree, modules: list[Module]) -> str:
    calls = sum(filter(None, {module.path: tree.calls(module) for module in modules}.values()))
    norm = tree.gradient_norm(modules)
    parts = [
        plural(len(modules), "module") if len(modules) > 1 else None,
        f"{plural(calls, 'call')} a step" if calls else None,
        None if norm is None else f"gradient norm {number(norm)}",
    ]
    return ", ".join(filter(None, parts))
