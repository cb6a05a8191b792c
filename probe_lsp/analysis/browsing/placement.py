"""A deep step's graph laid over the tree of modules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from probe_lsp.analysis.browsing.branches import Branches, RollUp
from probe_lsp.analysis.browsing.series import Indexes
from probe_lsp.analysis.deep_flow import CHANGED, DATA, PARAMETER
from probe_lsp.analysis.history import Layout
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
        nodes = self.nodes
        owners = {path: branches.at(path).index for path in {node.module for node in nodes}}
        self.owners = np.array([owners[node.module] for node in nodes], np.intp)
        if len(branches.paths) > 1:
            self._tell_models_apart(branches, models_of_parameters)
        self.roll_up = RollUp(branches, self.owners)
        sizes = {shape: size_of(shape) for shape in {node.shape for node in nodes}}
        self.sizes = np.array([sizes[node.shape] for node in nodes], float)
        self.largest = np.array([LARGEST.get(node.dtype, math.nan) for node in nodes], float)
        self._sites = np.array([node.site for node in nodes], float)
        self._op_numbers: dict[str, int] = {}
        self._ops = np.array([self._op_numbers.setdefault(node.op, len(self._op_numbers)) for node in nodes], np.intp)
        self.is_parameter = self.with_op(lambda op: op == PARAMETER)
        # Indexes and masks would drown the numbers.
        self.is_activation = ~self.is_parameter & np.array(
            ["float" in n.dtype or "complex" in n.dtype for n in nodes], bool
        )
        rows = np.arange(len(nodes), dtype=float)
        calls = np.where(self.with_op(lambda op: op in (DATA, PARAMETER, CHANGED)), np.nan, rows)
        # A branch's first node, past the end if it has none, and the result of its last call, -1 if it has none.
        self.first = np.nan_to_num(self.roll_up.reduce(np.fmin, rows), nan=len(nodes)).astype(np.intp)
        self.output = np.nan_to_num(self.roll_up.reduce(np.fmax, calls), nan=-1).astype(np.intp)

    def with_op(self, is_wanted: Callable[[str], bool]) -> Mask:
        return np.array(list(map(is_wanted, self._op_numbers)), bool)[self._ops]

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
