"""A deep step's graph laid over the tree of modules."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe_lsp.analysis.browsing.branches import Branches, RollUp
from probe_lsp.analysis.browsing.series import Floats, Indexes
from probe_lsp.analysis.deep_flow import CHANGED, DATA, PARAMETER
from probe_lsp.analysis.history import Layout, op_name
from probe_lsp.analysis.operators import UNINITIALISED
from probe_lsp.analysis.reasons import LARGEST

Mask = NDArray[np.bool_]
MOST_ELEMENTS = 1 << 62


def size_of(shape: tuple[int, ...]) -> float:
    """NaN for an empty tensor, which has no mean of any kind."""
    return float(min(abs(math.prod(shape)), MOST_ELEMENTS)) or math.nan


class Placement:
    """Each array has an element for each node, or for each branch."""

    def __init__(self, layout: Layout, branches: Branches, models_of_parameters: Mapping[int, int]) -> None:
        """The last gives the set of parameters that a node is one of, where that is known."""
        self.layout, self.nodes, self.branch_count = layout, layout.graph.nodes, len(branches.all)
        self.owners = self._by_field("module", lambda path: branches.at(path).index, np.intp)
        if len(branches.paths) > 1:
            self._tell_models_apart(branches, models_of_parameters)
        self.roll_up = RollUp(branches, self.owners)

    def warm_up(self) -> Iterator[None]:
        """Work out the arrays one by one, so that a large graph does not hold up a key press."""
        for name in ("_ops", "_sites", "sizes", "largest", "is_activation", "first", "output"):
            yield
            getattr(self, name)

    @cached_property
    def sizes(self) -> Floats:
        return self._by_field("shape", size_of, float)

    @cached_property
    def largest(self) -> Floats:
        return self._by_field("dtype", lambda dtype: LARGEST.get(dtype, math.nan), float)

    @cached_property
    def is_parameter(self) -> Mask:
        return self.with_op(lambda op: op == PARAMETER)

    @cached_property
    def is_uninitialised(self) -> Mask:
        return self.with_op(lambda op: op_name(op) in UNINITIALISED)

    @cached_property
    def is_activation(self) -> Mask:
        """Indexes, masks and whatever `torch.empty` held would drown the numbers."""
        is_float: Mask = self._by_field("dtype", lambda dtype: "float" in dtype or "complex" in dtype, bool)
        return is_float & ~(self.is_parameter | self.is_uninitialised)

    @cached_property
    def first(self) -> Indexes:
        """A branch's first node, or past the end if it has none."""
        rows = np.arange(len(self.nodes), dtype=float)
        return np.nan_to_num(self.roll_up.reduce(np.fmin, rows), nan=len(rows)).astype(np.intp)

    @cached_property
    def output(self) -> Indexes:
        """The result of a branch's last call, or -1 if it has none."""
        is_given = self.with_op(lambda op: op in (DATA, PARAMETER, CHANGED))
        calls = np.where(is_given, np.nan, np.arange(len(self.nodes)))
        return np.nan_to_num(self.roll_up.reduce(np.fmax, calls), nan=-1).astype(np.intp)

    def with_op(self, is_wanted: Callable[[str], bool]) -> Mask:
        names, numbers = self._ops
        return np.array(list(map(is_wanted, names)), bool)[numbers]

    def at_sites(self, sites: list[int]) -> Mask:
        return np.isin(self._sites, np.array(sites, float))

    def origins(self, is_bad: Mask) -> Mask:
        """The bad nodes that have no bad input."""
        if not is_bad.any():
            return is_bad
        users, inputs = self._edges
        result = is_bad.copy()
        result[users[is_bad[inputs]]] = False
        return result

    def _by_field(self, field: str, value_of: Callable[[Any], object], dtype: type) -> NDArray[Any]:
        return np.fromiter(map(cache(value_of), map(attrgetter(field), self.nodes)), dtype, len(self.nodes))

    @cached_property
    def _sites(self) -> Floats:
        return self._by_field("site", float, float)

    @cached_property
    def _ops(self) -> tuple[Iterable[str], Indexes]:
        numbers: dict[str, int] = {}
        return numbers, self._by_field("op", lambda op: numbers.setdefault(op, len(numbers)), np.intp)

    @cached_property
    def _edges(self) -> tuple[Indexes, Indexes]:
        users, inputs = [], []
        for row, node in enumerate(self.nodes):
            for each in node.inputs:
                if type(each) is int and 0 <= each < row:
                    users.append(row)
                    inputs.append(each)
        return np.array(users, np.intp), np.array(inputs, np.intp)

    def _tell_models_apart(self, branches: Branches, models_of_parameters: Mapping[int, int]) -> None:
        """Two models may have modules of one path. An outermost call is of the model whose parameters it uses."""
        untrained = branches.paths.keys() - models_of_parameters.values()
        ends = {row + 1 for row in self.layout.graph.outputs if 0 <= row < len(self.nodes)}
        for start, end in pairwise(sorted({0, len(self.nodes)} | ends)):
            inside = [(row, self.nodes[row]) for row in range(start, end) if self.nodes[row].module]
            paths = {node.module for _, node in inside}
            used = {models_of_parameters.get(each) for _, node in inside for each in node.inputs if type(each) is int}
            fitness = {
                key: (len(paths & modules.keys()), key in used, key in untrained)
                for key, modules in branches.paths.items()
            }
            modules = branches.paths[max(fitness, key=fitness.__getitem__)]
            for row, node in inside:
                if branch := modules.get(node.module):
                    self.owners[row] = branch.index
