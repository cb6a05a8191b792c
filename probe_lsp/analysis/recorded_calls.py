"""The calls of a run's deep steps, each with the statistics of what it was given."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from probe_lsp.analysis import operators
from probe_lsp.analysis.deep_flow import CHANGED, OPAQUE
from probe_lsp.trace.calls import Given, Signature
from probe_lsp.trace.reader import Cursor
from probe_lsp.trace.records import Deep, Finding, Graph, GraphNode, Operand, Site
from probe_lsp.trace.stats import COLUMNS, UNMEASURED, Stats


class RecordedCall(NamedTuple):
    signature: Signature
    site: Site | None
    module: str
    # One for each of the signature's inputs.
    operands: list[Operand]
    # What flowed into its result.
    gradient: Operand


def distinct_calls(process: Path) -> tuple[list[RecordedCall], set[str]]:
    """Each with the statistics of the last deep step that made it; and the ops that compute but have no signature."""
    history = _History(process)
    latest = {graph.id: (graph, deep) for graph, deep in history.steps() if not deep.faulty}
    found: dict[Signature, RecordedCall] = {}
    unrecorded = set()
    for graph, deep in reversed(latest.values()):
        step = _Step(history, graph, deep)
        for row, node in enumerate(graph.nodes):
            computes = (
                "float" in node.dtype and node.inputs and node.op != CHANGED and not operators.only_moves(node.op)
            )
            if computes and not history.signatures[node.site, node.op]:
                unrecorded.add(node.op.removeprefix(OPAQUE))
            for signature in history.signatures[node.site, node.op]:
                if signature not in found and (call := step.call(row, signature)) and _has_its_shapes(call):
                    found[signature] = call
    return [found.get(each) or history.without_statistics(each) for each in history.in_order], unrecorded


def faulty_call(process: Path, finding: Finding) -> RecordedCall | None:
    """The call in which a deep step saw the finding's non-finite values arise."""
    history = _History(process)
    for graph, deep in history.steps():
        if not finding.step <= deep.step <= finding.last_step:
            continue
        step = _Step(history, graph, deep)
        for row, node in enumerate(graph.nodes):
            site = history.sites.get(node.site)
            is_there = site and (site.user, site.library) == (finding.location, finding.library)
            if is_there and operators.canonical(node.op) == finding.op and step.is_bad(row, finding.phase):
                calls = filter(None, (step.call(row, each) for each in history.signatures[node.site, node.op]))
                return max(calls, key=_has_its_shapes, default=None)
    return None


class _History:
    def __init__(self, process: Path) -> None:
        self._process = process
        self.sites: dict[int, Site] = {}
        self.signatures: dict[tuple[int, str], list[Signature]] = defaultdict(list)
        self.in_order: list[Signature] = []

    def steps(self) -> Iterator[tuple[Graph, Deep]]:
        graph = None
        for record in Cursor(self._process, kinds=(Site, Signature, Graph, Deep)):
            match record:
                case Site():
                    self.sites[record.id] = record
                case Signature():
                    self.signatures[record.site, record.op].append(record)
                    self.in_order.append(record)
                case Graph():
                    graph = record
                case Deep() if graph and graph.id == record.graph:
                    yield graph, record

    def without_statistics(self, signature: Signature) -> RecordedCall:
        operands = [Operand(each.dtype, each.shape, UNMEASURED) for each in signature.inputs]
        return RecordedCall(signature, self.sites.get(signature.site), "", operands, Operand("", (), UNMEASURED))


class _Step:
    def __init__(self, history: _History, graph: Graph, deep: Deep) -> None:
        self._sites, self._nodes = history.sites, graph.nodes
        self._values, self._gradients = deep.values.numbers(), deep.gradients.numbers()

    def call(self, row: int, signature: Signature) -> RecordedCall | None:
        """None if the node's inputs do not fit the signature."""
        node = self._nodes[row]
        numbers, rows = [each.number for each in signature.call.values() if isinstance(each, Given)], self._inputs(node)
        row_of = dict(zip(numbers, rows, strict=False))
        if len(numbers) != len(rows) or sorted(row_of) != list(range(len(signature.inputs))):
            return None
        operands = [self._operand(row_of[number], self._values) for number in range(len(row_of))]
        if [each.dtype for each in operands] != [each.dtype for each in signature.inputs]:
            return None
        gradient = self._operand(row, self._gradients)
        return RecordedCall(signature, self._sites.get(node.site), node.module, operands, gradient)

    def is_bad(self, row: int, phase: str) -> bool:
        if phase == "backward":
            return any(self._operand(each, self._gradients).stats.nonfinite for each in self._inputs(self._nodes[row]))
        return self._operand(row, self._values).stats.nonfinite

    def _inputs(self, node: GraphNode) -> list[int]:
        return [each for each in node.inputs if isinstance(each, int) and 0 <= each < len(self._nodes)]

    def _operand(self, row: int, table: tuple[float, ...]) -> Operand:
        numbers, node = table[row * COLUMNS : (row + 1) * COLUMNS], self._nodes[row]
        return Operand(node.dtype, node.shape, Stats(*numbers) if len(numbers) == COLUMNS else UNMEASURED)


def _has_its_shapes(call: RecordedCall) -> bool:
    return [each.shape for each in call.operands] == [each.shape for each in call.signature.inputs]
