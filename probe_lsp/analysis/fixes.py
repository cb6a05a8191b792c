"""Edits for the remedies that are mechanical."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from probe_lsp.analysis.operators import canonical
from probe_lsp.analysis.reasons import DOMAINS
from probe_lsp.source.comments import IGNORE
from probe_lsp.source.edits import Point, Span
from probe_lsp.source.syntax import Edit, Syntax, applied, insertion
from probe_lsp.trace.records import Finding, Operand

SAFE_EPS = "1e-4"
# How far a dtype's values must be from 0, and from 1, to stay apart from it.
_MARGINS = {"float16": (SAFE_EPS, "1e-3"), "bfloat16": ("1e-8", "1e-2")}
_WIDE_MARGINS = ("1e-8", "1e-6")
_LOST_EPS = re.compile(r"eps (?:of (\d[\d.e+-]*) .*rounds to 0|is 0)")
_TAKE_EPS = ("normalize", "cosine_similarity", "pairwise_distance", "layer_norm", "rms_norm", "group_norm")
_MODULES = {"torch", "F", "functional", "special", "linalg"}
_OPERATORS = {ast.Div: "div", ast.Pow: "pow", ast.Mult: "mul", ast.MatMult: "matmul", ast.Add: "add", ast.Sub: "sub"}
_CAST_BY_AUTOCAST = ("matmul", "linear", "einsum")


class Fix(NamedTuple):
    title: str
    edits: list[Edit]


class _Operation(NamedTuple):
    node: ast.expr | ast.stmt
    name: str
    operands: list[ast.expr]


def remedies(finding: Finding, syntax: Syntax, span: Span) -> list[Fix]:
    """For a finding whose expression is at `span`, as it ran. The best comes first."""
    if not finding.rule.startswith("nonfinite-") or not finding.exact or finding.library:
        return []
    # A method call that is continued on a new line is recorded from the method's name on.
    nodes = [node for node in syntax.around(span) if syntax.span(node).end == span.end]
    operation = next(filter(None, map(_operation, reversed(nodes))), None)
    if operation is None:
        return []
    fixes = [*_raise_eps(finding, syntax, operation)]
    if finding.inputs and finding.rule != "nonfinite-input":
        fixes += [*_clamp(finding, syntax, operation), *_widen(finding, syntax, operation)]
    return [fix for fix in fixes if fix.edits and Syntax(applied(fix.edits, syntax.lines)).tree.body]


def silence(rule: str, syntax: Syntax, span: Span) -> Fix | None:
    """On the first of the expression's lines where a comment changes nothing."""
    for number in range(span.start.line, min(span.end.line + 1, len(syntax.lines))):
        line = syntax.lines[number]
        if (comment := IGNORE.search(line)) and comment[1] is not None:
            edit = insertion(Point(number, comment.end(1)), f", {rule}" if comment[1].strip() else rule)
        else:
            edit = insertion(Point(number, len(line.rstrip())), f"  # probe: ignore[{rule}]")
        if not syntax.is_changed_by([edit]):
            return Fix(f"Ignore {rule} on this line", [edit])
    return None


def _operation(node: ast.expr | ast.stmt) -> _Operation | None:
    match node:
        case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right) if type(operator) in _OPERATORS:
            return _Operation(node, _OPERATORS[type(operator)], [left, right])
        case ast.Call(ast.Attribute(owner, name), arguments):
            is_function = ast.unparse(owner).rpartition(".")[2] in _MODULES
            return _Operation(node, canonical(name), [*arguments] if is_function else [owner, *arguments])
        case ast.Call(ast.Name(name), arguments):
            return _Operation(node, canonical(name), [*arguments])
    return None


def _clamp(finding: Finding, syntax: Syntax, operation: _Operation) -> Iterator[Fix]:
    name, operands, inputs = operation.name, operation.operands, finding.inputs
    if name != ("div" if finding.op == "reciprocal" and name == "div" else finding.op) or not operands:
        return
    if name in DOMAINS:
        low, high, _ = DOMAINS[name]
        if inputs[0].stats.min <= low or inputs[0].stats.max >= high:
            yield Fix(f"Clamp the argument of {name}", syntax.call_method(operands[0], _clamping(low, high, inputs[0])))
    elif name == "pow" and inputs[0].stats.min <= 0 and len(inputs) == 1:
        if not _is_number(operands[0]) and "range" not in finding.what:
            yield Fix("Clamp the base", syntax.call_method(operands[0], _clamping(0, math.inf, inputs[0])))
    elif name in ("div", "reciprocal") and (len(inputs) == 2 or finding.op == "reciprocal"):
        divisor = operands[: 2 if name == "div" else 1][-1]
        # Clamping a divisor that can be negative would change sound results.
        if inputs[-1].stats.min == 0 and not _is_number(divisor):
            yield Fix("Clamp the divisor", syntax.call_method(divisor, _clamping(0, math.inf, inputs[-1])))


def _clamping(low: float, high: float, operand: Operand) -> str:
    if "float" not in operand.dtype and high == math.inf:
        return f"clamp_min({low + 1:g})"
    beside_zero, beside_one = _MARGINS.get(operand.dtype, _WIDE_MARGINS)
    least = f"{low:g} + {beside_one}" if low else beside_zero
    return f"clamp_min({least})" if high == math.inf else f"clamp({least}, {high:g} - {beside_one})"


def _raise_eps(finding: Finding, syntax: Syntax, operation: _Operation) -> Iterator[Fix]:
    lost = _LOST_EPS.search(finding.what)
    if not lost:
        return
    title, node = f"Raise eps to {SAFE_EPS}", operation.node
    if finding.op and finding.op.endswith(".step"):
        calls = [each for each in ast.walk(syntax.tree) if isinstance(each, ast.Call)]
        made = [each for each in calls if f"{ast.unparse(each.func).rpartition('.')[2]}.step" == finding.op]
        if len(made) == 1:
            yield Fix(title, syntax.set_keyword(made[0], "eps", SAFE_EPS))
        return
    # The eps is in the expression, or else the only one of that size in the function or the file.
    for scope in (*reversed([*syntax.around(syntax.span(node))]), syntax.tree):
        constants = (each for each in ast.walk(scope) if isinstance(each, ast.Constant))
        literals = [each for each in constants if isinstance(each.value, float) and f"{each.value:g}" == lost[1]]
        if literals:
            if len(literals) == 1 or scope is node:
                yield Fix(title, [Edit(syntax.span(each), SAFE_EPS) for each in literals])
            return
        if scope is node and isinstance(node, ast.Call) and operation.name in _TAKE_EPS:
            yield Fix(title, syntax.set_keyword(node, "eps", SAFE_EPS))
            return


def _widen(finding: Finding, syntax: Syntax, operation: _Operation) -> Iterator[Fix]:
    """Only for an operator that the line itself names: a module's weights would stay narrow."""
    node, name, operands = operation
    is_named = name == finding.op or (name in _CAST_BY_AUTOCAST and finding.op in _CAST_BY_AUTOCAST)
    if not is_named or isinstance(node, ast.AugAssign) or name == "to" or "beyond float16" not in finding.what:
        return
    tensors = [each for each in operands if not _is_number(each) and not isinstance(each, ast.Constant | ast.Starred)]
    if name not in _CAST_BY_AUTOCAST:
        # One wide operand promotes the rest, but only where both are known to be tensors is the first surely one.
        is_certain = len(tensors) == 1 or len(finding.inputs) > 1 or isinstance(node, ast.Call)
        if tensors and is_certain:
            yield Fix("Compute in float32", syntax.call_method(tensors[0], "float()"))
    elif outside := _outside_autocast(syntax, node, tensors):
        casts = [edit for each in tensors for edit in syntax.call_method(each, "float()")]
        yield Fix("Compute in float32", outside + casts)


def _outside_autocast(syntax: Syntax, node: ast.expr | ast.stmt, tensors: list[ast.expr]) -> list[Edit]:
    """Under autocast a product of float32 tensors is cast down again."""
    statement = [each for each in syntax.around(syntax.span(node)) if isinstance(each, ast.stmt)][-1]
    start, end = syntax.span(statement)
    indent = syntax.lines[start.line][: start.column]
    names = (each.id for tensor in tensors for each in [_receiver(tensor)] if isinstance(each, ast.Name))
    tensor = next(names, None)
    imports = (alias for each in ast.walk(syntax.tree) if isinstance(each, ast.Import) for alias in each.names)
    has_torch = any(alias.name.partition(".")[0] == "torch" and not alias.asname for alias in imports)
    # The rest of the statement leaves autocast too, so it must not call a module that counts on it.
    calls_others = any(isinstance(each, ast.Call) and _calls_a_module(each) for each in ast.walk(statement))
    if not tensor or not has_torch or indent.strip() or hasattr(statement, "body") or calls_others:
        return []
    more = "\t" if "\t" in indent else "    "
    opening = insertion(start, f"with torch.autocast({tensor}.device.type, enabled=False):\n{indent}{more}")
    return [opening, *(insertion(Point(line, 0), more) for line in range(start.line + 1, end.line + 1))]


def _receiver(node: ast.expr) -> ast.expr:
    """The `k` in `k.transpose(-1, -2)`, `k.mT` and `k[0]`."""
    match node:
        case ast.Call(ast.Attribute(owner)) | ast.Attribute(owner) | ast.Subscript(owner):
            inner = _receiver(owner)
            return node if isinstance(inner, ast.Name) and inner.id in (*_MODULES, "self") else inner
    return node


def _calls_a_module(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) or ast.unparse(call.func).rpartition(".")[0] == "self"


def _is_number(node: ast.expr) -> bool:
    return all(
        isinstance(each, ast.Constant | ast.UnaryOp | ast.BinOp | ast.operator | ast.unaryop) for each in ast.walk(node)
    )
