"""The numbers and options that a call was given, where they are not the reference's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from probe_lsp.analysis.comparing.distance import FLOAT32, HIGHEST_MASK_VALUE, relative
from probe_lsp.analysis.comparing.trails import Taken
from probe_lsp.trace.calls import Call

if TYPE_CHECKING:
    from probe_lsp.analysis.comparing.forward import Forward, Verdict


def changed_arguments(forward: Forward, node: int, verdict: Verdict) -> str:
    """Such as "1e-05 where the reference has 1e-06"; empty if there is no such difference, or rounding explains it."""
    alignment = forward.alignment
    theirs, ours, their_node = alignment.reference, alignment.target, alignment.theirs[node]
    is_alike = theirs.is_imported == ours.is_imported and theirs.nodes[their_node].op == ours.nodes[node].op
    # A number may follow from the dtype, as `finfo.eps` does, and a rewritten call may say the same in other words.
    is_doubtful = theirs.nodes[their_node].dtype != ours.nodes[node].dtype or (
        verdict.given and forward.is_edited(node)
    )
    if not is_alike or ((is_doubtful or alignment.calls_between(node)) and verdict.error <= verdict.allowed):
        return ""
    before, after = theirs.numbers(their_node), ours.numbers(node)
    # The number may itself have been computed from tensors that rounding has touched.
    slack = max(16 * FLOAT32, min(verdict.allowed, 0.25) if verdict.given else 0.0)
    for old, new in zip(before, after, strict=True) if len(before) == len(after) else ():
        if relative(old, new) > slack and max(old, new) > HIGHEST_MASK_VALUE:
            return f"{_number(new)} where the reference has {_number(old)}"
    if verdict.given and verdict.error <= verdict.allowed:
        return ""
    old_options, new_options = _options(forward.reference, their_node), _options(forward.target, node)
    changed = (name for name in new_options if old_options.get(name, new_options[name]) != new_options[name])
    return "; ".join(f"{name}={new_options[name]!r} where the reference has {old_options[name]!r}" for name in changed)


def _number(value: float) -> str:
    text = f"{value:.7g}"
    return f"{text}.0" if text.lstrip("-").isdecimal() else text


def _options(taken: Taken, node: int) -> dict[str, object]:
    """The keyword arguments, if all calls at the site had the same ones."""
    calls = taken.trail.signatures.get((taken.nodes[node].site, taken.nodes[node].op), [])
    options = [_plain_keywords(call) for call in calls]
    return options[0] if options and all(each == options[0] for each in options) else {}


def _plain_keywords(call: Call) -> dict[str, object]:
    plain = {name: value for name, value in call.kwargs if value is None or isinstance(value, bool | int | str)}
    return {name: value for name, value in plain.items() if name != "inplace"}
