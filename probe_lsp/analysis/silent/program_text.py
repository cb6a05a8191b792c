"""What the program's text says about paths that have not run yet. It goes by indentation, and compiles nothing."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from probe_lsp.analysis.silent.look import Context
from probe_lsp.trace.records import Source

_WITHOUT_GRADIENTS = re.compile(r"^with .*\b(no_grad|inference_mode)\(")
_CONDITION = re.compile(r"\b(if|elif|else)\b")
# A condition on how far training has come.
_PROGRESS = r"(?<![a-z])(step|iter|epoch|warm|stage|phase|(un)?fr(ee|o)z)|[<>]=? *\d\d"
_SCHEDULE = re.compile(rf"\b(if|elif|set_grad_enabled)\b[^:]*({_PROGRESS})")
_CLASS, _SETUP, _FORWARD = re.compile(r"^class "), re.compile(r"^def \w*(init|reset)"), re.compile(r"^def forward\(")
_METHOD_CALL, _ATTRIBUTE = re.compile(r"\.(\w+)\("), re.compile(r"\.(\w+)(\[?)")
_BY_COMPUTED_NAME = re.compile(r"\bgetattr\(\w+, *(?![\"' ])")
_OPTIMIZER_STEP = re.compile(r"opt\w*\.step\(|\.step\(\)")
_LONGEST_LINE = 400


class _Line(NamedTuple):
    text: str
    # The first lines of the blocks around it, outermost first. An `else` comes with its `if`.
    blocks: tuple[str, ...]

    def is_under(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, (*self.blocks, self.text)))


def called_without_gradients(context: Context) -> set[str]:
    lines = (line for _, line in _all_lines(context) if line.is_under(_WITHOUT_GRADIENTS))
    return {name for line in lines for name in _METHOD_CALL.findall(line.text)}


def is_on_a_schedule(context: Context, site: int) -> bool:
    file, number = context.line_of(site) or ("", 0)
    line = _outline(context.sources[file]).get(number) if file in context.sources else None
    return line is not None and line.is_under(_SCHEDULE)


def has_a_later_step(context: Context, sites_of_steps: Collection[int]) -> bool:
    """Whether a call of `step`, other than these and a scheduler's, waits for its time."""
    known = set(map(context.line_of, sites_of_steps))
    calls = (line for place, line in _all_lines(context) if _OPTIMIZER_STEP.search(line.text) and place not in known)
    return any("sched" not in line.text and line.is_under(_SCHEDULE) for line in calls)


def adds_parameter_groups(context: Context) -> bool:
    return any(".add_param_group(" in line.text for _, line in _all_lines(context))


def kept_for_other_paths(context: Context) -> set[str]:
    """Attributes that their classes use only under a condition, by index or computed name, or outside `forward`."""
    found = [_uses_of_attributes(source) for source in context.sources.values()]
    return {name for kept, _ in found for name in kept} - {name for _, others in found for name in others}


@lru_cache(maxsize=256)
def _uses_of_attributes(source: Source) -> tuple[set[str], set[str]]:
    built: set[tuple[str, str]] = set()
    always: set[tuple[str, str]] = set()
    sometimes: set[tuple[str, str]] = set()
    choosers: set[str] = set()
    for line in _outline(source).values():
        if owner := next(filter(_CLASS.search, reversed(line.blocks)), None):
            is_certain = line.is_under(_FORWARD) and not line.is_under(_CONDITION)
            for name, index in _ATTRIBUTE.findall(line.text):
                uses = built if line.is_under(_SETUP) else always if is_certain and not index else sometimes
                uses.add((owner, name))
            if _BY_COMPUTED_NAME.search(line.text) and not line.is_under(_SETUP):
                choosers.add(owner)
    kept = {use for use in built - always if use in sometimes or use[0] in choosers}
    return {name for _, name in kept}, {name for _, name in built - kept}


def _all_lines(context: Context) -> Iterator[tuple[tuple[str, int], _Line]]:
    for file, source in context.sources.items():
        yield from (((file, number), line) for number, line in _outline(source).items())


@lru_cache(maxsize=256)
def _outline(source: Source) -> dict[int, _Line]:
    lines: dict[int, _Line] = {}
    around: list[tuple[int, str]] = []
    for number, whole in enumerate(source.lines(), 1):
        text, indent = whole[:_LONGEST_LINE].partition("#")[0].strip(), len(whole) - len(whole.lstrip())
        if text:
            # A closing bracket ends a long signature, and not its block.
            goes_on = text.startswith(("else:", "elif ", ")"))
            while around and around[-1][0] >= indent + goes_on:
                around.pop()
            lines[number] = _Line(text, tuple(header for _, header in around))
            around.append((indent, text))
    return lines
