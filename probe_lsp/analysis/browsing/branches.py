"""A process's modules as one tree in which repeated blocks fold, and the rolling up of values over it."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from probe_lsp.analysis.browsing.series import Floats, Indexes
from probe_lsp.analysis.modules import Module

FEWEST_IN_A_FOLD = 3
# A trace may claim any depth. The calls of deeper modules count as outside any.
DEEPEST = 64


@dataclass(slots=True, eq=False)
class Branch:
    """A module, a fold of like modules, or all that is outside any. Those below it have the indexes up to `end`."""

    index: int
    name: str
    path: str
    kind: str
    parent: Branch | None = None
    module: Module | None = None
    depth: int = 0
    end: int = 0
    children: list[Branch] = field(default_factory=list)

    @property
    def is_fold(self) -> bool:
        return self.module is None and self.parent is not None

    def ancestors(self) -> list[Branch]:
        return [self.parent, *self.parent.ancestors()] if self.parent else []


class Branches:
    """A branch keeps its index when more models come."""

    def __init__(self) -> None:
        self.outside = Branch(0, "(no module)", "", "", end=1)
        self.all, self.roots = [self.outside], [self.outside]
        # For each model, by its set of parameters: its modules by their paths, and the owner of each parameter.
        self.paths: dict[int, dict[str, Branch]] = {}
        self.owners: dict[int, dict[int, int]] = {}
        self._by_path: dict[str, Branch] = {}

    def add(self, root: Module) -> None:
        self.roots.append(self._add_module(root, None))

    def at(self, path: str | None) -> Branch:
        """In the first model that has such a module."""
        return self._by_path.get(path or "", self.outside)

    def _add_module(self, module: Module, parent: Branch | None) -> Branch:
        branch = self._new(module.name, module.path, module.class_name, parent, module)
        self._by_path.setdefault(module.path, branch)
        self.paths.setdefault(module.parameter_set, {}).setdefault(module.path, branch)
        self.owners.setdefault(module.parameter_set, {}).update(dict.fromkeys(module.parameters, branch.index))
        for _, group in groupby(module.children if branch.depth < DEEPEST else (), _likeness):
            alike, holder = list(group), branch
            if len(alike) >= FEWEST_IN_A_FOLD:
                first, last = alike[0], alike[-1]
                kind = f"{len(alike)} \N{MULTIPLICATION SIGN} {first.class_name}"
                holder = self._new(f"{first.name}…{last.name}", f"{first.path}…{last.name}", kind, branch, None)
            for child in alike:
                self._add_module(child, holder)
            holder.end = len(self.all)
        branch.end = len(self.all)
        return branch

    def _new(self, name: str, path: str, kind: str, parent: Branch | None, module: Module | None) -> Branch:
        self.all.append(branch := Branch(len(self.all), name, path, kind, parent, module))
        if parent:
            branch.depth = parent.depth + 1
            parent.children.append(branch)
        return branch


def _likeness(module: Module) -> Hashable:
    """Blocks repeat if their names differ only in numbers, and they are built alike."""
    return re.sub(r"\d+", "0", module.name), tuple(each.class_name for each in module.walk())


class RollUp:
    """From a value for each member to one for each branch, over its own members and all below it."""

    def __init__(self, branches: Branches, owners: Sequence[int] | Indexes) -> None:
        self._order = np.argsort(np.asarray(owners, np.intp), kind="stable")
        self._sorted = np.asarray(owners, np.intp)[self._order]
        self._bounds = np.searchsorted(self._sorted, [(each.index, each.end) for each in branches.all]).ravel()
        self._is_empty = self._bounds[::2] == self._bounds[1::2]

    def members(self, branch: Branch) -> Indexes:
        """Its own, in order."""
        return self._order[slice(*np.searchsorted(self._sorted, [branch.index, branch.index + 1]))]

    def reduce(self, how: np.ufunc, values: Floats) -> Floats:
        """Along the last axis. A branch without members gets NaN."""
        # reduceat takes no bound past the end.
        padded = np.concatenate([values[..., self._order], np.zeros((*values.shape[:-1], 1))], axis=-1)
        return np.where(self._is_empty, np.nan, how.reduceat(padded, self._bounds, axis=-1)[..., ::2])
