"""One process of a dump as a list of records, which grows with the dump."""

import copy
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from probe_lsp.analysis.imported.entries import Dumped, DumpedStep, Entry, read_step
from probe_lsp.analysis.imported.faults import judge, loss_of
from probe_lsp.analysis.imported.graphs import DumpedGraph
from probe_lsp.analysis.imported.stacks import Sites
from probe_lsp.analysis.reducer import Reducer
from probe_lsp.errors import TraceError
from probe_lsp.settings import load_settings
from probe_lsp.trace import msprobe_layout
from probe_lsp.trace.layout import Stamp, stamp_of
from probe_lsp.trace.msprobe_layout import StepFiles
from probe_lsp.trace.reader import Slices
from probe_lsp.trace.records import Deep, End, Gap, Graph, Header, Model, Parameters, Record, Repeat, Site, Step
from probe_lsp.trace.stats import Packed
from probe_lsp.trace.summary import Summary

ROOT = "model"
FREE_BENCHMARK = "msprobe's free_benchmark verdicts, which flag healthy code: use `probe run --perturb`"
_Stamps = tuple[int, list[Stamp | None]]


class Importer:
    def __init__(self, process: Path) -> None:
        self.process = process
        # A new object after each change.
        self.summary = Summary()
        self._seen: list[_Stamps] | None = None
        self._slices, self._step_count = Slices(), 0
        self._start_over()

    def _start_over(self) -> None:
        self.records: list[Record] = []
        self._summary = Summary()
        # For each step whose dump has checksums or tensor files: its folder, and each node's tensor.
        self.details: dict[int, tuple[Path, list[Dumped]]] = {}
        self._read: list[_Stamps] = []
        self._reducer = Reducer(load_settings(self.process.parent).thresholds)
        self._sites = Sites(self._add)
        self._graph = Graph(-1, [])
        self._parameters: Parameters | None = None
        self._cause: str | None = None

    def refresh(self, deadline: float = math.inf) -> bool:
        """Return whether it has imported all that there is."""
        return self._slices.run(self._import_news, deadline)

    def progress(self) -> tuple[int, int]:
        return len(self._read), self._step_count

    def _import_news(self) -> Iterator[None]:
        steps = msprobe_layout.steps(self.process)
        stamps = [(each.number, [stamp_of(each.files[name]) for name in sorted(each.files)]) for each in steps]
        self._step_count = len(steps)
        if stamps == self._seen:
            return
        # A rerun writes over the last run's files.
        if stamps[: len(self._read)] != self._read:
            self._start_over()
        if not self.records:
            rank, started = msprobe_layout.rank_of(self.process), _time_of(steps[0]) if steps else 0.0
            self._add(Header(rank, 1, 0, "", started, "msprobe dump", "", {"msprobe": ""}, "always"))
            self._add(End(started))
        provisional: list[Record] = []
        for files, stamp in [*zip(steps, stamps, strict=True)][len(self._read) :]:
            stand_ins = self._import(files)
            # msprobe writes a step's files empty first, so the last step may yet be filled in.
            if stand_ins and files is steps[-1]:
                provisional = stand_ins
                break
            for record in stand_ins:
                self._add(record)
            self._read.append(stamp)
            yield
        self._seen, self.summary = stamps, copy.deepcopy(self._summary)
        for record in provisional:
            self.summary.add(record)

    def _import(self, files: StepFiles) -> list[Record]:
        """Return the records that stand for the step, if it has nothing to import."""
        if "free_benchmark.csv" in files.files:
            self._add(Gap(FREE_BENCHMARK))
        try:
            step = None if files.main.suffix.lower() == ".csv" else read_step(files)
        except TraceError as error:
            return [Gap(f"step {files.number}: {error}", "unreadable")]
        if step is None or not step.entries:
            return [Step(files.number, _time_of(files), True)]
        self._add_step(step, files)
        return []

    def _add_step(self, step: DumpedStep, files: StepFiles) -> None:
        def site_of(entry: Entry) -> Site:
            return self._sites.site(step.stacks.get(entry.forward_key) or [])

        number, entries = files.number, step.entries
        parameters = self._add_model(entries)
        verdict = judge(step, number, msprobe_layout.rank_of(self.process), site_of)
        if verdict and verdict.is_inherited and self._cause:
            self._add(Repeat(self._cause, number))
        elif verdict:
            self._add(verdict.finding)
            self._cause = verdict.finding.id
        self._add_graph(DumpedGraph(entries, site_of), files, faulty=verdict is not None)
        gradients = dict(_parameters(entries, "parameters_grad"))
        norms = [gradients[name].operand.stats.norm if name in gradients else 0.0 for name in parameters.names]
        loss = loss_of(entries)
        is_training = bool(loss) or any(each.direction != "forward" for each in entries)
        value = loss[1].operand.stats.max if loss else None
        sets = [(parameters.id, Packed.of(norms))] if gradients else []
        self._add(Step(number, _time_of(files), is_training, value, gradient_norms=sets))

    def _add_graph(self, graph: DumpedGraph, files: StepFiles, faulty: bool) -> None:
        if not graph.nodes:
            return
        if (graph.nodes, graph.calls) != (self._graph.nodes, self._graph.calls):
            self._graph = Graph(self._graph.id + 1, graph.nodes, dict(graph.calls))
            self._add(self._graph)
        values = [each.operand.stats for each in graph.tensors]
        packed_values, packed_gradients = (
            Packed.of([*chain.from_iterable(each)]) for each in (values, graph.gradients)
        )
        self._add(Deep(files.number, self._graph.id, packed_values, packed_gradients, faulty))
        if any(each.checksum or each.file for each in graph.tensors):
            self.details[files.number] = (files.folder, graph.tensors)

    def _add_model(self, entries: list[Entry]) -> Parameters:
        """The root has no entry, nor has a container that is never called."""
        classes = {each.module: each.op for each in entries if each.is_module and each.direction == "forward"}
        if self._parameters or not classes:
            return self._parameters or Parameters(0, [])
        parts = (path.split(".") for path in classes if path)
        paths = dict.fromkeys(".".join(names[: depth + 1]) for names in parts for depth in range(len(names)))
        self._parameters = Parameters(0, list(dict(_parameters(entries, "forward"))))
        self._add(self._parameters)
        self._add(Model([(ROOT, classes.get("", "")), *((path, classes.get(path, "")) for path in paths)]))
        return self._parameters

    def _add(self, record: Record) -> None:
        try:
            records = list(self._reducer.feed(record))
        except (ArithmeticError, ValueError) as error:
            # A dump's statistics need not be those of any tensor.
            records = [record, Gap(f"a step could not be analysed: {error!r}")]
        for each in records:
            self.records.append(each)
            self._summary.add(each)


def _parameters(entries: list[Entry], direction: str) -> Iterator[tuple[str, Dumped]]:
    for entry in entries:
        if entry.direction == direction:
            yield from ((f"{entry.module}.{name}".lstrip("."), tensor) for name, tensor in entry.parameters.items())


def _time_of(files: StepFiles) -> float:
    stamp = stamp_of(files.main)
    return stamp.modified_ns / 1e9 if stamp else 0.0
