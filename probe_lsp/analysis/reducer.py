"""The one incremental pass from records to findings, for a live run and for a stored trace alike."""

from __future__ import annotations

from collections.abc import Iterator

from probe_lsp.analysis.deep_flow import DeepFlow
from probe_lsp.thresholds import Thresholds
from probe_lsp.trace.records import Deep, Finding, Graph, Header, Record, Repeat, Site
from probe_lsp.trace.stats import COLUMNS, Stats

_NAN_COLUMN = Stats._fields.index("nan")


class Reducer:
    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._rank = 0
        self._sites: dict[int, Site] = {}
        self._graph: Graph | None = None
        self._last_steps: dict[str, int] = {}

    def feed(self, record: Record) -> Iterator[Record]:
        """The record and what follows from it. A finding that was already made comes out as a repeat, once a step."""
        match record:
            case Finding() if record.id not in self._last_steps:
                self._last_steps[record.id] = record.last_step
            case Finding():
                yield from self.feed(Repeat(record.id, record.last_step))
                return
            case Repeat():
                if self._last_steps.get(record.finding) == record.step:
                    return
                self._last_steps[record.finding] = record.step
            case Header():
                self._rank = record.rank
            case Site():
                self._sites[record.id] = record
            case Graph():
                self._graph = record
        yield record
        if isinstance(record, Deep) and not record.faulty:
            for finding in self._judge(record):
                yield from self.feed(finding)

    def _judge(self, deep: Deep) -> Iterator[Finding]:
        graph = self._graph
        if graph and graph.id == deep.graph and any(count > 0 for count in deep.values.numbers()[_NAN_COLUMN::COLUMNS]):
            flow = DeepFlow(graph.nodes, deep.values.rows(), deep.gradients.rows(), self._sites)
            yield from flow.absorbed_nans(deep.step, self._rank)
