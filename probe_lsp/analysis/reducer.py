"""The one incremental pass from records to findings, for a live run and for a stored trace alike."""

from collections.abc import Iterator

from msgspec.structs import replace

from probe_lsp.analysis.deep_flow import DeepFlow
from probe_lsp.analysis.silent.judge import Judge
from probe_lsp.analysis.silent.look import Context
from probe_lsp.analysis.trend import Trends
from probe_lsp.thresholds import Thresholds
from probe_lsp.trace import records
from probe_lsp.trace.records import Deep, End, Finding, Graph, Record, Repeat, Step
from probe_lsp.trace.stats import COLUMNS, Stats

_NAN_COLUMN = Stats._fields.index("nan")


class Reducer:
    def __init__(self, thresholds: Thresholds) -> None:
        self._context = Context(thresholds)
        self._judge = Judge(self._context)
        self._trends = Trends(self._context.sites)
        self._graph: Graph | None = None
        self._last_steps: dict[str, int] = {}
        self._faults: set[str] = set()
        self._all_steps_are_deep = False

    def feed(self, record: Record) -> Iterator[Record]:
        """The record and what follows from it. A finding that was already made comes out as a repeat, once a step."""
        findings: list[Finding] = []
        match record:
            case Step():
                findings = self._judge.step(record)
            case Deep() if not record.faulty and self._graph and self._graph.id == record.graph:
                findings = self._examine(self._graph, record)
            case Finding() if record.id not in self._last_steps:
                self._last_steps[record.id] = record.last_step
                if record.rule.startswith("nonfinite") and record.severity != "info":
                    record = self._note_fault(record)
                # A warning that was taken back may be given again.
                elif record.replaces and record.severity == "info":
                    self._last_steps.pop(record.replaces, None)
            case Finding():
                yield from self.feed(Repeat(record.id, record.last_step))
                return
            case Repeat():
                if self._last_steps.get(record.finding) == record.step:
                    return
                self._last_steps[record.finding] = record.step
                if record.finding in self._faults:
                    self._judge.note_fault(record.step)
            case End():
                for finding in self._judge.end():
                    yield from self.feed(finding)
            case _:
                self._learn(record)
        yield record
        for finding in findings:
            yield from self.feed(finding)

    def _learn(self, record: Record) -> None:
        match record:
            case records.Header():
                self._judge.rank, self._all_steps_are_deep = record.rank, record.deep == "always"
            case records.Site():
                self._context.sites[record.id] = record
            case records.Source():
                self._context.sources[record.file] = record
            case records.Model():
                self._context.classes |= record.modules
            case records.Parameters():
                self._context.parameter_names[record.id] = record.names
            case records.Weights():
                self._context.roster.weights = record
            case records.Spike():
                self._judge.spike(record)
            case Graph():
                self._graph = record

    def _examine(self, graph: Graph, deep: Deep) -> list[Finding]:
        findings: list[Finding] = []
        self._trends.add(graph, deep)
        if any(count > 0 for count in deep.values.numbers()[_NAN_COLUMN::COLUMNS]):
            flow = DeepFlow(graph.nodes, deep.values.rows(), deep.gradients.rows(), self._context.sites)
            findings += flow.absorbed_nans(deep.step, self._judge.rank)
        # When all steps are deep, the silent rules keep to those in which the weights were looked at.
        if deep.updates or not (self._all_steps_are_deep and self._context.roster.weights):
            findings += self._judge.look(graph, deep)
        return findings

    def _note_fault(self, finding: Finding) -> Finding:
        self._faults.add(finding.id)
        if finding.rule == "nonfinite-backward" and not finding.replaces:
            finding = replace(finding, replaces=self._judge.collapse_finding())
        self._judge.note_fault(finding.last_step)
        trend = self._trends.sentence_for(finding)
        return replace(finding, notes=[*finding.notes, trend]) if trend and trend not in finding.notes else finding
