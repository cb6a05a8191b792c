"""The numbers and options that a call was given, where they are not the reference's."""

from collections.abc import Callable

from probe_lsp.analysis.comparing.distance import FLOAT32, HIGHEST_MASK_VALUE, relative
from probe_lsp.analysis.comparing.trails import Taken
from probe_lsp.trace.calls import Call, Items
lazy from probe_lsp.analysis.comparing.forward import Forward, Verdict

_ARITHMETIC = ("add", "sub", "mul", "div", "pow")
# By keyword or by position.
Plain = dict[str | int, object]


def changed_arguments(forward: Forward, node: int, verdict: Verdict) -> str:
    """Such as "1e-05 where the reference has 1e-06"; empty if there is no such difference, or rounding explains it."""
    alignment, their_node = forward.alignment, forward.alignment.theirs[node]
    theirs, ours = alignment.reference, alignment.target
    one, other = theirs.nodes[their_node], ours.nodes[node]
    # A dump has all of a call's numbers, and a trace only those that it computes with.
    is_alike = one.op == other.op and theirs.is_imported == ours.is_imported
    if not is_alike and not (
        theirs.is_imported != ours.is_imported and theirs.ops[their_node] == ours.ops[node] in _ARITHMETIC
    ):
        return ""
    is_small = verdict.error <= verdict.allowed
    # A number may follow from the dtype, as `finfo.eps` does, or make up for a call that only one side has.
    if is_small and (one.dtype != other.dtype or alignment.calls_between(node)):
        return ""
    # Options and whole numbers may say the same in other words, as dim=-1 and dim=2 do.
    may_be_synonyms = is_small and verdict.given > 0
    if not may_be_synonyms and (options := _changes(forward, node, _keywords)):
        return options
    # A number may itself have been computed from tensors that rounding has touched.
    slack = max(16 * FLOAT32, min(verdict.allowed, 0.25) if verdict.given else 0.0)
    before, after = theirs.numbers(their_node), ours.numbers(node)
    for pair in zip(before, after, strict=True) if len(before) == len(after) else ():
        is_synonym = may_be_synonyms and all(map(float.is_integer, pair))
        if relative(*pair) > slack and max(pair) > HIGHEST_MASK_VALUE and not is_synonym:
            return f"{_number(pair[1])} where the reference has {_number(pair[0])}"
    return ""


def changed_sizes(forward: Forward, node: int) -> str:
    """Dimensions, strides, groups and the like. They may change harmlessly, so they only explain a difference."""
    return _changes(forward, node, _positional)


def _number(value: float) -> str:
    text = f"{value:.7g}"
    return f"{text}.0" if text.lstrip("-").isdecimal() else text


def _changes(forward: Forward, node: int, arguments_of: Callable[[Call], Plain]) -> str:
    old = _common(forward.reference, forward.alignment.theirs[node], arguments_of)
    new = _common(forward.target, node, arguments_of)
    return "; ".join(
        f"{f'{name}=' * isinstance(name, str)}{new[name]!r} where the reference has {old[name]!r}"
        for name in new
        if old.get(name, new[name]) != new[name]
    )


def _common(taken: Taken, node: int, arguments_of: Callable[[Call], Plain]) -> Plain:
    """The arguments that all calls at the site agree in."""
    calls = taken.trail.signatures.get((taken.nodes[node].site, taken.nodes[node].op), [])
    first, *others = [*map(arguments_of, calls)] or [{}]
    return {name: value for name, value in first.items() if all((name, value) in each.items() for each in others)}


def _keywords(call: Call) -> Plain:
    return {name: value for name, value in call.kwargs if isinstance(value, int | str | None) and name != "inplace"}


def _positional(call: Call) -> Plain:
    values = (each.items if isinstance(each, Items) and each.kind != "slice" else each for each in call.args)
    return {
        position: each
        for position, each in enumerate(values)
        if all(isinstance(part, int | str) for part in (each if isinstance(each, tuple) else [each]))
    }
