"""Choosing calls by the names that msprobe gives them, and steps by the program's own count."""

import dis
import glob
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from probe_lsp.capture.recording.chooser import Aliases, Choice, Chooser
from probe_lsp.capture.traits import Traits
from probe_lsp.msprobe.translation import Translation
from probe_lsp.recording_plan import Detail, plan_from
from probe_lsp.selection import Names

# For so many of probe's steps after `step()`, modules are looked into in case `start()` comes inside one.
STEPS_TO_EXPECT_A_START = 2
_DIRECTIONS = ("forward", "backward")
_NAMESPACES = {"Functional": torch.nn.functional, "Torch": torch, "Distributed": torch.distributed}
_OPERATOR_CODES = {dis.opmap[each] for each in ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE")}


class CustomApi(NamedTuple):
    prefix: str


class MsprobeChooser(Chooser):
    def __init__(self, translation: Translation) -> None:
        self._counts: Counter[Aliases] = Counter()
        super().__init__(plan_from(translation.detail, translation.choices))
        self.detail_of_saved = Detail[translation.detail_of_saved.upper()]
        self.modules = self.ops = _substrings(translation.listed)
        self._tensors = _substrings(translation.tensors_listed)
        self.is_open = self.is_automatic = translation.is_automatic
        self.step = 0
        self.rank: int | None = None
        self.starts_inside_modules = False
        self.units: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self.suspends_operators = False
        self._paths: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()

    @property
    def may_open(self) -> bool:
        return self.is_open or self.starts_inside_modules or self._steps_waited < STEPS_TO_EXPECT_A_START

    def name_modules(self, models: Module | list[Module]) -> None:
        """Their paths have the wrappers in them, and a model's index if there are several."""
        for index, model in enumerate([models] if isinstance(models, Module) else models):
            prefix = "" if model is models else str(index)
            self._paths.update({module: path for path, module in model.named_modules(prefix=prefix) if path})

    def takes_step(self, step: int) -> bool:
        return super().takes_step(step if self.is_automatic else self.step)

    def takes_rank(self, rank: int) -> bool:
        return super().takes_rank(rank if self.rank is None else self.rank)

    def next_step(self) -> None:
        self._steps_waited += 1
        if self.is_automatic:
            self.rewind()

    def rewind(self) -> None:
        super().rewind()
        self._counts.clear()
        self._steps_waited = 0

    def enter_module(self, module: Module, path: str) -> Choice | None:
        choice = super().enter_module(module, path)
        return Choice(self.units[module], self.plan.detail) if self.units and module in self.units else choice

    def unused_patterns(self) -> Iterator[str]:
        for key, patterns in (("list", self.ops), ("tensor_list", self._tensors)):
            yield from (f"no call matched {each[1:-1]!r} in {key}" for each in patterns.unused())
        yield from self._unused_ends()

    def _module_aliases(self, module: Module, path: str) -> Aliases:
        name = f"Module.{self._paths.get(module, path)}.{type(module).__name__}"
        count = self._count((name,))
        return tuple(f"{name}.{direction}.{count}" for direction in _DIRECTIONS)

    def _operator_aliases(self, name: str, called: Any, frame: FrameType) -> Aliases:
        names = _operator_names(name, called, frame)
        count = self._count(names)
        return tuple(f"{each}.{count}.{direction}" for each in names for direction in _DIRECTIONS)

    def _count(self, names: Aliases) -> int:
        count = self._counts[names]
        self._counts[names] += self.is_open
        return count

    def _is_inside_a_match(self) -> bool:
        return self.plan.words >= {"modules", "operators"} and super()._is_inside_a_match()

    def _takes_module(self, is_matched: bool) -> bool:
        return "modules" in self.plan.words and (is_matched or not self.modules)

    def _takes_operator(self, aliases: Aliases) -> bool:
        is_matched = self.ops.match(*aliases) or not self.ops or self._is_inside_a_match()
        return is_matched and "operators" in self.plan.words and not self.suspends_operators

    def _detail(self, aliases: Aliases) -> Detail:
        return Detail.TENSORS if self._tensors.match(*aliases) else self.plan.detail


def _substrings(items: list[str]) -> Names:
    return Names(",".join(f"*{glob.escape(each)}*" for each in items))


def _operator_names(name: str, called: Any, frame: FrameType) -> Aliases:
    """A function may be in more than one namespace."""
    if not isinstance(called, Traits):
        return (f"{called.prefix if isinstance(called, CustomApi) else 'Custom'}.{name}",)
    if spaces := [prefix for prefix, space in _NAMESPACES.items() if vars(space).get(name) is called.function]:
        return tuple(f"{prefix}.{name}" for prefix in spaces)
    if not hasattr(torch.Tensor, name) or getattr(called.function, "__qualname__", "").partition(".")[0] == name:
        return (f"Torch.{name}",)
    # torch hands `x + y` on as `x.add(y)`.
    if not name.startswith("__") and frame.f_code.co_code[frame.f_lasti] in _OPERATOR_CODES:
        name = f"__{'i' * name.endswith('_')}{name.rstrip('_').replace('div', 'truediv')}__"
    return (f"Tensor.{name}",)
