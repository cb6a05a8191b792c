"""One step of one process, with each statistic for every call and branch."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from probe_lsp.analysis.browsing.branches import Branch, Branches
from probe_lsp.analysis.browsing.measures import Measures, Statistic, WeightMeasures, scale_of
from probe_lsp.analysis.browsing.placement import Mask, Placement
from probe_lsp.analysis.browsing.series import Floats
from probe_lsp.analysis.history import Frame, Result
from probe_lsp.trace.records import Deep, Step, Updates, Weight, Weights
from probe_lsp.trace.stats import Stats, UpdateStats

# A branch, or a node by its row in the graph.
Item = Branch | int


def weights_by_node(weights: Weights | None, updates: Updates | None) -> dict[int, tuple[Weight, UpdateStats]]:
    pairs = zip(weights.weights, updates.rows.update_rows(), strict=False) if weights and updates else ()
    return {int(row.node): (weight, row) for weight, row in pairs if 0 <= row.node < math.inf}


class Moment:
    """In a run without deep steps the graph is empty. `updated` is the last deep step so far that has updates."""

    def __init__(
        self,
        branches: Branches,
        placement: Placement,
        deep: Deep,
        step: Step | None,
        updated: Deep | None,
        weights: Weights | None,
    ) -> None:
        self.branches, self.placement, self.deep, self.step = branches, placement, deep, step
        self._updates, self._weights = updated.updates if updated else None, weights
        self._has_updates_graph = updated is not None and updated.graph == deep.graph
        self._measures = Measures(placement, [deep], [scale_of(step)])
        self._of_branches: dict[Statistic, Floats] = {}

    @cached_property
    def parameters(self) -> dict[int, tuple[Weight, UpdateStats]]:
        return weights_by_node(self._weights, self._updates) if self._has_updates_graph else {}

    @cached_property
    def origins(self) -> Mask:
        """Where NaN or Inf enters: in the forward pass, or else in the backward pass."""
        origins = self.placement.origins(self._measures.bad_values[0])
        if not origins.any():
            origins = origins.copy()
            origins[np.flatnonzero(self._measures.bad_gradients[0])[-1:]] = True
        return origins

    def owner(self, item: Item) -> Branch:
        return item if isinstance(item, Branch) else self.branches.all[self.placement.owners[item]]

    def result(self, item: Item) -> Result | None:
        """A branch's is that of its last call. The gradient is without the loss scale."""
        row = int(self.placement.output[item.index]) if isinstance(item, Branch) else item
        if row < 0:
            return None
        result, scale = Frame(self.deep, self.placement.layout).result(row), scale_of(self.step)
        return result._replace(gradient=Stats._make([*(n / scale for n in result.gradient[:4]), *result.gradient[4:]]))

    def value(self, statistic: Statistic, item: Item) -> float:
        if isinstance(item, Branch):
            return float(self.of_branches(statistic)[item.index])
        return float(self.of_calls(statistic)[item])

    def of_calls(self, statistic: Statistic) -> Floats:
        values: Floats = self._measures.of_calls(statistic)[0]
        return self._update_ratios if statistic is Statistic.UPDATE_RATIO else values

    def of_branches(self, statistic: Statistic) -> Floats:
        if statistic not in self._of_branches:
            self._of_branches[statistic] = self._roll_up(statistic)[0]
        return self._of_branches[statistic]

    @cached_property
    def _update_ratios(self) -> Floats:
        ratios = np.full(len(self.placement.nodes), np.nan)
        rows: Sequence[int] = [row for row in self.parameters if row < len(ratios)]
        ratios[rows] = [self.parameters[row][1].ratio for row in rows]
        return ratios

    def _roll_up(self, statistic: Statistic) -> Floats:
        if statistic is Statistic.GRADIENT_NORM and self.step:
            return WeightMeasures(self.branches).gradient_norms([self.step])[1]
        if statistic is Statistic.UPDATE_RATIO and self._weights and self._updates:
            return WeightMeasures(self.branches).update_ratios(self._weights, [self._updates.rows])
        if statistic.is_of_weights:
            return np.full((1, len(self.branches.all)), np.nan)
        return self._measures.of_branches(statistic)
