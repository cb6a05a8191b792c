"""Edits for the remedies that are mechanical."""

import ast
import builtins
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from probe_lsp.analysis.operators import canonical, family
from probe_lsp.analysis.reasons import DOMAINS
from probe_lsp.source.comments import IGNORE
from probe_lsp.source.edits import Point, Span
from probe_lsp.source.syntax import Edit, Syntax, insertion
from probe_lsp.trace.records import Finding, Operand

SAFE_EPS = "1e-4"
# How far a dtype's values must be from 0, and from 1, to stay apart from it.
_MARGINS = {"float16": (SAFE_EPS, "1e-3"), "bfloat16": ("1e-8", "1e-2")}
_WIDE_MARGINS = ("1e-8", "1e-6")
_NEGATIVE_BASE = re.compile("fractional power of|derivative at a negative base")
_ZERO_BASE = re.compile("negative power of 0|derivative at a base of 0")
# The name in the code, the operator that ran, and how many operands and tensors they have when the last divides.
_DIVISIONS = (("div", "div", 2, 2), ("div", "reciprocal", 2, 1), ("reciprocal", "reciprocal", 1, 1))
_LOST_EPS = re.compile(r"eps (?:of (\d[\d.e+-]*) .*rounds to 0|is 0)")
# How many arguments each takes before its eps. No optimizer takes fewer than three.
_BEFORE_EPS = dict.fromkeys(("normalize", "cosine_similarity", "pairwise_distance", "rms_norm"), 3)
_BEFORE_EPS |= {"layer_norm": 4, "group_norm": 4}
_BEFORE_AN_OPTIMIZERS_EPS = 3
_FLOORS = ("clamp", "clamp_min", "clip")
_MODULES = {"torch", "F", "functional", "special", "linalg"}
_OPERATORS = {ast.Div: "div", ast.Pow: "pow", ast.Mult: "mul", ast.MatMult: "matmul", ast.Add: "add", ast.Sub: "sub"}
_CAST_BY_AUTOCAST = ("matmul", "linear", "einsum")
# These take float32 beside float16, so they may leave autocast with the product that they stand around.
_MIX_DTYPES = family(
    "add sub mul div pow sqrt softmax log_softmax masked_fill sum mean size float "
    "t transpose permute view reshape flatten squeeze unsqueeze contiguous"
)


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
    if finding.inputs and finding.rule != "nonfinite-input" and _takes_copies(operation):
        fixes += [*_clamp(finding, syntax, operation), *_widen(finding, syntax, operation)]
    return [fix for fix in fixes if fix.edits and not syntax.is_broken_by(fix.edits)]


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


def _takes_copies(operation: _Operation) -> bool:
    """An operator that works in place would change the copy. With `out=`, or `*`, the operands are not in sight."""
    call = operation.node
    return not isinstance(call, ast.Call) or not (
        (ast.unparse(call.func).endswith("_") and operation.name != "div")
        or any(each.arg in (None, "out") for each in call.keywords)
        or any(isinstance(each, ast.Starred) for each in call.args)
    )


def _tensors(finding: Finding, operation: _Operation) -> list[ast.expr]:
    """The operands that are the finding's inputs, or none if any could be something else: a number, None, a module."""
    unknown = [each for each in operation.operands if not _is_literal(each)]
    return unknown if len(unknown) == len(finding.inputs) else []


def _clamp(finding: Finding, syntax: Syntax, operation: _Operation) -> Iterator[Fix]:
    name, operands, inputs = operation.name, operation.operands, finding.inputs
    tensors, first, last = _tensors(finding, operation), inputs[0], inputs[-1]
    if any("complex" in each.dtype for each in inputs):
        return
    if name == finding.op and name in DOMAINS and tensors:
        low, high, is_finite_at_ends = DOMAINS[name]
        # Their values for negative numbers are sound, and so is a whole number's at the edge.
        spoils = first.stats.min < 0 if name.endswith("gamma") else is_finite_at_ends and "float" not in first.dtype
        if (first.stats.min <= low or first.stats.max >= high) and not spoils:
            yield Fix(f"Clamp the argument of {name}", syntax.call_method(tensors[0], _clamping(low, high, first)))
    elif name == finding.op == "pow" and len(operands) == 2 and len(inputs) == 1 and not _is_literal(operands[0]):
        # A negative base is sound for a whole exponent.
        reason = _NEGATIVE_BASE if first.stats.min < 0 else _ZERO_BASE
        if reason.search(finding.what):
            yield Fix("Clamp the base", syntax.call_method(operands[0], _clamping(0, math.inf, first)))
    elif (name, finding.op, len(operands), len(inputs)) in _DIVISIONS:
        is_a_tensor = not _is_literal(operands[-1]) and (finding.op == "reciprocal" or tensors)
        # Clamping a divisor that can be negative would change sound results.
        if is_a_tensor and last.stats.min == 0:
            yield Fix("Clamp the divisor", syntax.call_method(operands[-1], _clamping(0, math.inf, last)))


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
        if len(made) == 1 and _may_name_eps(made[0], _BEFORE_AN_OPTIMIZERS_EPS):
            yield Fix(title, syntax.set_keyword(made[0], "eps", SAFE_EPS))
        return
    # The eps is in the expression, or else the only one of that size in the function or the file.
    for scope in (*reversed([*syntax.around(syntax.span(node))]), syntax.tree):
        constants = (each for parent in ast.walk(scope) for each in _used_as_eps(parent))
        literals = [each for each in constants if isinstance(each.value, float) and f"{each.value:g}" == lost[1]]
        if literals:
            if len(literals) == 1 or scope is node:
                yield Fix(title, [Edit(syntax.span(each), SAFE_EPS) for each in literals])
            return
        if scope is node and isinstance(node, ast.Call) and operation.name in _BEFORE_EPS:
            if _may_name_eps(node, _BEFORE_EPS[operation.name]):
                yield Fix(title, syntax.set_keyword(node, "eps", SAFE_EPS))
            return


def _may_name_eps(call: ast.Call, arguments_before: int) -> bool:
    """Not where it may be given already, by position or by unpacking."""
    unpacks = any(isinstance(each, ast.Starred) for each in call.args) or not all(each.arg for each in call.keywords)
    return len(call.args) <= arguments_before and not unpacks


def _used_as_eps(parent: ast.AST) -> list[ast.Constant]:
    """Those that are added, are a floor or are named so. A learning rate may well be of the same size."""
    values: list[ast.expr | None] = []
    match parent:
        case ast.BinOp(left, ast.Add(), right):
            values = [left, right]
        case ast.Call(ast.Attribute(_, name), arguments, keywords) if name.rstrip("_") in _FLOORS:
            values = [*arguments, *(each.value for each in keywords)]
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if "eps" in ast.unparse(target).lower():
            values = [value]
        case ast.keyword(str(name), value) if "eps" in name.lower():
            values = [value]
        case ast.arguments():
            names = [*parent.posonlyargs, *parent.args, *parent.kwonlyargs]
            defaults = zip(names[::-1], [*parent.defaults, *parent.kw_defaults][::-1], strict=False)
            values = [default for each, default in defaults if "eps" in each.arg.lower()]
    return [each for each in values if isinstance(each, ast.Constant)]


def _widen(finding: Finding, syntax: Syntax, operation: _Operation) -> Iterator[Fix]:
    """Only for an operator that the line itself names: a module's weights would stay narrow."""
    node, name, _ = operation
    is_named = name == finding.op or (name in _CAST_BY_AUTOCAST and finding.op in _CAST_BY_AUTOCAST)
    tensors = _tensors(finding, operation)
    if not is_named or not tensors or name == "to" or "beyond float16" not in finding.what:
        return
    if name in _CAST_BY_AUTOCAST:
        if outside := _outside_autocast(syntax, node, tensors):
            casts = [edit for each in tensors for edit in syntax.call_method(each, "float()")]
            yield Fix("Compute in float32", outside + casts)
    elif not isinstance(node, ast.AugAssign) and (len(tensors) == 1 or name in _MIX_DTYPES):
        if _reaches_a_layer(syntax, node):
            return
        # One wide operand promotes the rest, unless it has no dimensions.
        widened = next((each for each, given in zip(tensors, finding.inputs, strict=True) if given.shape), tensors[0])
        yield Fix("Compute in float32", syntax.call_method(widened, "float()"))


def _reaches_a_layer(syntax: Syntax, node: ast.expr | ast.stmt) -> bool:
    """In its own function. A float16 layer or product refuses the float32 that the result would be."""
    functions = (each for each in syntax.around(syntax.span(node)) if isinstance(each, ast.FunctionDef))
    scope, names = [syntax.tree, *functions][-1], set[str]()

    def holds_it(part: ast.AST) -> bool:
        return any(each is node or (isinstance(each, ast.Name) and each.id in names) for each in ast.walk(part))

    for each in sorted((each for each in ast.walk(scope) if isinstance(each, ast.Assign)), key=syntax.span):
        if holds_it(each.value):
            names |= set(map(ast.unparse, each.targets))
    later = (each for each in ast.walk(scope) if isinstance(each, ast.Call | ast.BinOp) and each is not node)
    return any(_is_a_layer(each) and holds_it(each) for each in later if (each.end_lineno or 0) >= node.lineno)


def _is_a_layer(node: ast.Call | ast.BinOp) -> bool:
    """A product, or a call of anything but torch's functions and a tensor's methods."""
    operation = _operation(node)
    if operation and (operation.name in _CAST_BY_AUTOCAST or operation.name.startswith("conv")):
        return True
    if not isinstance(node, ast.Call):
        return False
    name = ast.unparse(node.func)
    return name.startswith("self.") or not (isinstance(node.func, ast.Attribute) or hasattr(builtins, name))


def _outside_autocast(syntax: Syntax, node: ast.expr | ast.stmt, tensors: list[ast.expr]) -> list[Edit]:
    """Under autocast a product of float32 tensors is cast down again."""
    statement = [each for each in syntax.around(syntax.span(node)) if isinstance(each, ast.stmt)][-1]
    start, end = syntax.span(statement)
    indent = syntax.lines[start.line][: start.column]
    names = (each.id for tensor in tensors for each in [_receiver(tensor)] if isinstance(each, ast.Name))
    tensor = next(names, None)
    imports = (alias for each in ast.walk(syntax.tree) if isinstance(each, ast.Import) for alias in each.names)
    has_torch = any(alias.name.partition(".")[0] == "torch" and not alias.asname for alias in imports)
    # The rest of the statement leaves autocast too, so nothing in it may count on that.
    others = (each for each in ast.walk(statement) if each is not node and isinstance(each, ast.Call | ast.BinOp))
    needs_autocast = not all(map(_mixes_dtypes, others)) or _has_more_tensors(node)
    is_plain = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return) and not indent.strip()
    if not tensor or not has_torch or not is_plain or needs_autocast:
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


def _mixes_dtypes(node: ast.Call | ast.BinOp) -> bool:
    operation = _operation(node)
    return operation.name in _MIX_DTYPES if operation else isinstance(node, ast.BinOp)


def _has_more_tensors(node: ast.expr | ast.stmt) -> bool:
    """A module's, as in `block.linear(x)`, or one that is given by name."""
    if not isinstance(node, ast.Call):
        return False
    owner, _, name = ast.unparse(node.func).rpartition(".")
    return bool(node.keywords) or (name == "linear" and owner.rpartition(".")[2] not in _MODULES)


def _is_literal(node: ast.expr) -> bool:
    parts = ast.Constant | ast.UnaryOp | ast.BinOp | ast.Tuple | ast.List | ast.operator | ast.unaryop | ast.Load
    return all(isinstance(each, parts) for each in ast.walk(node))
