"""A process's whole course: each statistic over the steps, and any deep step on demand."""

import bisect
import math
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from probe_lsp.analysis.browsing.branches import Branch, Branches
from probe_lsp.analysis.browsing.measures import Measures, Statistic, WeightMeasures, measure_results, scale_of, sets_of
from probe_lsp.analysis.browsing.moment import Item, Moment, weights_by_node
from probe_lsp.analysis.browsing.placement import Placement
from probe_lsp.analysis.browsing.series import Points, Series
from probe_lsp.analysis.history import History, Layout
from probe_lsp.analysis.modules import build_modules
from probe_lsp.analysis.streams import cursor_of
from probe_lsp.trace.packed_graph import NODES_IN_A_SLICE
from probe_lsp.trace.records import Deep, Graph, GraphNode, Model, Record, Step, Weight, Weights
from probe_lsp.trace.stats import Packed, UpdateStats

# Steps are measured in batches, which are small enough not to hold up a key press.
MOST_BYTES_IN_A_BATCH = 128 << 10
BYTES_OF_ANY_RECORD = 64
# Past this, older deep steps are listed ever more sparsely.
MOST_BYTES_OF_LISTED_STEPS = 12 << 20
BYTES_OF_A_LISTED_STEP = 768
_NO_GRAPH = Layout(Graph(-1, []), {})
_NO_DEEP = Deep(-1, -1, Packed(False, b""), Packed(False, b""), False)

# A segment, and an offset in it.
Position = tuple[int, int]


class Listed(NamedTuple):
    """Where a deep step lies, with its graph, and the last deep step up to it that has updates."""

    step: int
    record: Step | None
    at: Position
    graph_at: Position
    is_faulty: bool
    updated: tuple[int, Position] | None


class Course(History):
    def __init__(self, process: Path) -> None:
        super().__init__(process)
        self.has_caught_up = False
        self._moment: tuple[Listed, Moment] | None = None

    def read(self, seconds: float = math.inf) -> bool:
        is_all = super().read(seconds)
        if is_all:
            self.has_caught_up = True
            self._take_deep(None)
            self._measure()
        return is_all

    def over_steps(self, statistic: Statistic, item: Item, moment: Moment) -> Points:
        """For a single call, only in the deep steps that are kept in memory."""
        if isinstance(item, Branch):
            return self.series[statistic].points.channel(item.index).known()
        shown = moment.placement.layout
        rows = {layout: _same_call(shown, item, layout) for layout in {frame.layout for frame in self.frames}}
        calls = [(frame, row) for frame in self.frames if (row := rows[frame.layout]) is not None]
        steps = [frame.deep.step for frame, _ in calls]
        if statistic is Statistic.UPDATE_RATIO:
            weights = (self._weights_by_node(frame.deep).get(row) for frame, row in calls)
            values = np.array([each[1].ratio if each else math.nan for each in weights])[:, None]
        else:
            results = [frame.result(row) for frame, row in calls]
            scales = [scale_of(self.deep_steps[self.deep_step_index(step)].record) for step in steps]
            values = measure_results(statistic, results, scales)
        return Points.of(np.maximum.accumulate(np.array(steps, float)), values).known()

    def deep_step_index(self, step: int | None) -> int:
        """Of the last one up to a step. By default the newest, but a sound one, since after a fault all is NaN."""
        if step is not None:
            return max(bisect.bisect_right(self.deep_steps, step, key=lambda each: each.step) - 1, 0)
        indexes = reversed(range(len(self.deep_steps)))
        return next((index for index in indexes if not self.deep_steps[index].is_faulty), 0)

    def moment(self, step: int | None) -> Moment:
        """Without a deep step to show, it has the last step's gradient norms alone."""
        while self.deep_steps:
            listed = self.deep_steps[index := self.deep_step_index(step)]
            known = self._moment
            if known and known[0] is listed and known[1].placement.branch_count == len(self.branches.all):
                return known[1]
            self._moment = known = None
            if moment := self._load(listed):
                self._moment = listed, moment
                return moment
            # It has been thinned out since.
            del self.deep_steps[index]
        return Moment(self.branches, Placement(_NO_GRAPH, self.branches, {}), _NO_DEEP, self.last_step, None, None)

    def _start(self) -> None:
        super()._start()
        self._position = self._graph_at = self.cursor.position
        self.branches = Branches()
        self._weights: dict[int, Weights] = {}
        self._weight_measures = WeightMeasures(self.branches)
        self._placements: list[Placement] = []
        self._deep: tuple[Deep, Layout, Position, Position] | None = None
        self._has_trained = False
        self._start_series()

    def _start_series(self) -> None:
        self.loss, self.gradient_norm = Series(), Series()
        # With a channel for each branch.
        self.series = {statistic: Series() for statistic in Statistic}
        self.deep_steps: list[Listed] = []
        self.last_step: Step | None = None
        self._moment = None
        self._waiting_steps: list[Step] = []
        self._waiting_deeps: list[tuple[Layout, Deep, float]] = []
        self._waiting_bytes = 0

    def _add_large(self, record: Graph | Deep) -> Iterator[None]:
        layout = self._layout if self._layout and len(self._layout.graph.nodes) > NODES_IN_A_SLICE else None
        if isinstance(record, Deep) and layout and layout.graph.id == record.graph:
            yield from self._place(layout, record).warm_up()
        yield from super()._add_large(record)

    def _add(self, record: Record) -> None:
        before, self._position = self._position, self.cursor.position
        if type(record) is Step:
            self._add_step(record)
            return
        super()._add(record)
        start = before if before[0] == self._position[0] else (self._position[0], 0)
        match record:
            case Deep() if self._layout and self._layout.graph.id == record.graph:
                self._take_deep(None)
                self._deep = self.frames[-1].deep, self._layout, start, self._graph_at
            case Graph():
                self._graph_at = start
            case Weights():
                self._weights[record.id] = record
            case Model() if record.modules:
                self._measure()
                self.branches.add(build_modules(*self.models[-1], self))
                self._weight_measures = WeightMeasures(self.branches)

    def _add_step(self, step: Step) -> None:
        # Inference before training has numbers of its own.
        if step.training and not self._has_trained:
            self._has_trained = True
            self._keep_only(self.frames[-1:] if self._deep else [])
            self._start_series()
        if self._deep:
            self._take_deep(step)
        if step.training == self._has_trained:
            self.last_step = step
            self._waiting_steps.append(step)
            self._wait(_bytes_of(step))

    def _take_deep(self, step: Step | None) -> None:
        """A deep step's record comes before that of its step, which has the loss scale."""
        if self._deep is None:
            return
        (deep, layout, at, graph_at), self._deep = self._deep, None
        last = self.deep_steps[-1] if self.deep_steps else None
        if last and last.step >= deep.step:
            return
        updated = (deep.step, at) if deep.updates else last.updated if last else None
        record = step if step and step.number == deep.step else None
        self.deep_steps.append(Listed(deep.step, record, at, graph_at, deep.faulty, updated))
        if len(self.deep_steps) * (BYTES_OF_A_LISTED_STEP + _bytes_of(record)) > MOST_BYTES_OF_LISTED_STEPS:
            del self.deep_steps[1 : len(self.deep_steps) // 2 : 2]
        self._waiting_deeps.append((layout, deep, scale_of(record)))
        self._wait(len(deep.values.data) // 4)

    def _wait(self, size: int) -> None:
        self._waiting_bytes += size + BYTES_OF_ANY_RECORD
        if self._waiting_bytes > MOST_BYTES_IN_A_BATCH:
            self._measure()

    def _measure(self) -> None:
        for _, group in groupby(self._waiting_steps, sets_of):
            self._measure_steps(list(group))
        for layout, alike in groupby(self._waiting_deeps, lambda each: each[0]):
            _, deeps, scales = zip(*alike, strict=True)
            self._measure_deeps(layout, list(deeps), list(scales))
        self.revision += self._waiting_bytes > 0
        self._waiting_steps, self._waiting_deeps, self._waiting_bytes = [], [], 0

    def _measure_steps(self, steps: list[Step]) -> None:
        numbers = [step.number for step in steps]
        losses = [math.nan if s.loss is None else s.loss if s.loss == s.loss else math.inf for s in steps]
        self.loss.add(numbers, np.array(losses)[:, None])
        if steps[0].gradient_norms:
            whole, of_branches = self._weight_measures.gradient_norms(steps)
            self.gradient_norm.add(numbers, whole)
            self.series[Statistic.GRADIENT_NORM].add(numbers, of_branches)

    def _measure_deeps(self, layout: Layout, deeps: list[Deep], scales: list[float]) -> None:
        measures = Measures(self._place(layout, deeps[0]), deeps, scales)
        for statistic, series in self.series.items():
            if not statistic.is_of_weights:
                series.add([deep.step for deep in deeps], measures.of_branches(statistic))
        updated = [(deep.updates.weights, deep.step, deep.updates.rows) for deep in deeps if deep.updates]
        for key, group in groupby(updated, lambda each: each[0]):
            _, numbers, rows = zip(*group, strict=True)
            if weights := self._weights.get(key):
                self.series[Statistic.UPDATE_RATIO].add(numbers, self._weight_measures.update_ratios(weights, rows))

    def _place(self, layout: Layout, deep: Deep) -> Placement:
        """Two are kept: the one being read and the one being shown."""
        usable = [each for each in self._placements if each.branch_count == len(self.branches.all)]
        placement = next((each for each in usable if each.layout is layout), None)
        if placement is None:
            weights = self._weights_by_node(deep).items()
            placement = Placement(layout, self.branches, {row: w.slot[0] for row, (w, _) in weights if w.slot})
        self._placements = [placement, *(each for each in usable if each is not placement)][:2]
        return placement

    def _weights_by_node(self, deep: Deep) -> dict[int, tuple[Weight, UpdateStats]]:
        return weights_by_node(self._weights.get(deep.updates.weights) if deep.updates else None, deep.updates)

    def _load(self, listed: Listed) -> Moment | None:
        deep = self._load_deep(listed.step, listed.at)
        layout = self._load_layout(deep.graph, listed.graph_at) if deep else None
        if deep is None or layout is None:
            return None
        updated = deep if deep.updates or not listed.updated else self._load_deep(*listed.updated)
        weights = self._weights.get(updated.updates.weights) if updated and updated.updates else None
        return Moment(self.branches, self._place(layout, updated or deep), deep, listed.record, updated, weights)

    def _load_deep(self, step: int, at: Position) -> Deep | None:
        kept = (frame.deep for frame in self.frames if frame.deep.step == step)
        return next(kept, None) or self._search(Deep, at, lambda each: each.step == step)

    def _load_layout(self, graph: int, at: Position) -> Layout | None:
        known = [*(each.layout for each in self._placements), *(frame.layout for frame in self.frames)]
        if layout := next((each for each in known if each.graph.id == graph), None):
            return layout
        found = self._search(Graph, at, lambda each: each.id == graph)
        return Layout(found, self.sites) if found else None

    def _search[T](self, kind: type[T], at: Position, is_it: Callable[[T], bool]) -> T | None:
        """Thinning may have moved a record towards the start of its segment, or dropped it."""
        for offset in dict.fromkeys((at[1], 0)):
            for record in (cursor := cursor_of(self.process, at[0], offset, (kind,))):
                if cursor.position[0] > at[0]:
                    break
                if isinstance(record, kind) and is_it(record):
                    return record
        return None


def _bytes_of(step: Step | None) -> int:
    return sum([len(norms.data) for _, norms in step.gradient_norms]) if step else 0


def _same_call(layout: Layout, row: int, other: Layout) -> int | None:
    """In another graph: the call of that operator, site and module that has as many of them before it."""
    if other is layout:
        return row
    call = layout.graph.nodes[row]

    def rows_in(nodes: list[GraphNode]) -> list[int]:
        return [
            n
            for n, each in enumerate(nodes)
            if each.site == call.site and (each.module, each.op) == (call.module, call.op)
        ]

    return next(iter(rows_in(other.graph.nodes)[len(rows_in(layout.graph.nodes[:row])) :]), None)
