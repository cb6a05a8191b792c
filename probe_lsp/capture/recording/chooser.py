"""Which steps and calls a plan takes, and how much of each."""

from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.nn import Module

from probe_lsp.analysis.operators import canonical
from probe_lsp.recording_plan import Detail, End, Plan
from probe_lsp.selection import module_names, unmatched
from probe_lsp.trace.recorded import Side

# All that one call goes by.
Aliases = tuple[str, ...]
_SIDES = {
    ("forward", "inputs"): Side.INPUTS,
    ("forward", "outputs"): Side.OUTPUTS,
    ("backward", "inputs"): Side.OUTPUT_GRADIENTS,
    ("backward", "outputs"): Side.INPUT_GRADIENTS,
}


class Choice(NamedTuple):
    name: str
    detail: Detail


class _Marker:
    """Tells the calls at one end of a range."""

    def __init__(self, end: End) -> None:
        self.patterns, self._number, self.count = end.names, end.number, 0

    def is_at(self, aliases: Aliases) -> bool:
        if not self.patterns.match(*aliases):
            return False
        self.count += 1
        return self._number in (None, self.count - 1)


class _Running(NamedTuple):
    is_matched: bool
    ends_range: bool


class Chooser:
    """It is told of every call in a chosen step, in order."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.sides = Side(sum(side for words, side in _SIDES.items() if plan.words.issuperset(words)))
        self.detail_of_saved = Detail.TENSORS
        self.is_open = True
        self.modules, self.ops = plan.modules, plan.ops
        self._first, self._last = (end and _Marker(end) for end in (plan.first, plan.last))
        self._running: list[_Running] = []
        self.rewind()

    @property
    def needs_deep_steps(self) -> bool:
        """A comparison aligns runs by their deep steps, which cost little beside such a recording."""
        return self.plan.detail > (Detail.STATISTICS if self.plan.is_narrowed else Detail.STRUCTURE)

    @property
    def may_open(self) -> bool:
        """Whether to look into modules, in case calls are to be recorded before they return."""
        return True

    def takes_rank(self, rank: int) -> bool:
        return self.plan.ranks is None or rank in self.plan.ranks

    def takes_step(self, step: int) -> bool:
        return self.plan.steps is None or step in self.plan.steps

    def next_step(self) -> None:
        self.rewind()

    def rewind(self) -> None:
        self._is_in_range = self._first is None
        for marker in filter(None, (self._first, self._last)):
            marker.count = 0

    def enter_module(self, module: Module, path: str) -> Choice | None:
        aliases = self._module_aliases(module, path)
        is_matched = self.modules.match(*aliases) or self._is_inside_a_match()
        self._running.append(_Running(is_matched, self._advance(aliases)))
        if self._is_in_range and self._takes_module(is_matched):
            return Choice(type(module).__name__, self._detail(aliases))
        return None

    def leave_module(self) -> None:
        if self._running.pop().ends_range:
            self._is_in_range = False

    def operator(self, name: str, called: Any, frame: FrameType) -> Choice | None:
        """`called` is a torch function's traits, or a callable that is taken as a whole."""
        aliases = self._operator_aliases(name, called, frame)
        ends_range = self._advance(aliases)
        is_taken = self._takes_operator(aliases) and self._is_in_range
        self._is_in_range &= not ends_range
        return Choice(name, self._detail(aliases)) if is_taken else None

    def unused_patterns(self) -> Iterator[str]:
        yield from unmatched(self.modules, self.ops)
        yield from self._unused_ends()

    def _unused_ends(self) -> Iterator[str]:
        for which, marker in (("begin", self._first), ("end", self._last)):
            for pattern in marker.patterns.unused() if marker else ():
                yield f"no call matched {pattern!r}, which was to {which} the range"

    def _advance(self, aliases: Aliases) -> bool:
        """Return whether the range ends with this call."""
        if self._first and self._first.is_at(aliases):
            self._is_in_range = True
        return bool(self._last and self._last.is_at(aliases))

    def _is_inside_a_match(self) -> bool:
        return bool(self._running) and self._running[-1].is_matched

    def _module_aliases(self, module: Module, path: str) -> Aliases:
        return module_names(path, type(module).__name__)

    def _operator_aliases(self, name: str, called: Any, frame: FrameType) -> Aliases:
        return name, name.strip("_"), canonical(name)

    def _takes_module(self, is_matched: bool) -> bool:
        return "modules" in self.plan.words and (is_matched or not self.modules) and not self.ops

    def _takes_operator(self, aliases: Aliases) -> bool:
        is_matched = self.ops.match(*aliases) or not self.ops
        return is_matched and "operators" in self.plan.words and (not self.modules or self._is_inside_a_match())

    def _detail(self, aliases: Aliases) -> Detail:
        return self.plan.detail
