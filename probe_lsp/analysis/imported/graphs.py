"""A dumped step as a deep step."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from probe_lsp.analysis.deep_flow import DATA, OPAQUE, PARAMETER
from probe_lsp.analysis.imported.entries import Dumped, Entry
from probe_lsp.trace.records import GraphNode, Site
from probe_lsp.trace.stats import UNMEASURED, Stats


class DumpedGraph:
    """A module is a node only if its output is not that of a call inside it."""

    def __init__(self, entries: list[Entry], site_of: Callable[[Entry], Site]) -> None:
        self.nodes: list[GraphNode] = []
        self.tensors: list[Dumped] = []
        self.gradients: list[Stats] = []
        self.calls = Counter(each.module for each in entries if each.is_module and each.direction == "forward")
        self._rows: dict[tuple[Any, ...], int] = {}
        self._outputs: dict[str, list[int]] = {}
        self._weights = {tensor.identity for entry in entries for tensor in entry.parameters.values()}
        for entry in without_update(entries):
            if entry.direction in ("forward", "saved"):
                self._add_call(entry, site_of(entry).id)
            elif entry.direction == "backward":
                self._add_gradients(entry)

    def _add_call(self, entry: Entry, site: int) -> None:
        rows = self._outputs[entry.key] = []
        for output in entry.outputs:
            row = self._rows.get(output.identity) if entry.is_module else None
            if row is None or not is_inside(self.nodes[row].module, entry.module):
                given = [*entry.inputs, *entry.parameters.values()]
                inputs = tuple(each if isinstance(each, float) else self._row(each, entry, site) for each in given)
                row = self._add(OPAQUE * entry.is_module + entry.op, site, entry.module, inputs, output)
            rows.append(row)

    def _add_gradients(self, entry: Entry) -> None:
        rows = list(self._outputs.get(entry.forward_key, ()))
        for gradient in entry.inputs:
            if isinstance(gradient, Dumped):
                row = next((row for row in rows if self.nodes[row].shape == gradient.operand.shape), None)
                if row is not None:
                    rows.remove(row)
                    self.gradients[row] = gradient.operand.stats

    def _row(self, tensor: Dumped, entry: Entry, site: int) -> int:
        row = self._rows.get(tensor.identity)
        op = PARAMETER if tensor.identity in self._weights else DATA
        return self._add(op, site, entry.module, (), tensor) if row is None else row

    def _add(self, op: str, site: int, module: str, inputs: tuple[int | float, ...], tensor: Dumped) -> int:
        row = self._rows[tensor.identity] = len(self.nodes)
        self.nodes.append(GraphNode(op, site, module, inputs, tensor.operand.dtype, tensor.operand.shape))
        self.tensors.append(tensor)
        self.gradients.append(UNMEASURED)
        return row


def is_inside(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(f"{module}.")


def without_update(entries: list[Entry]) -> list[Entry]:
    """What follows the last backward entry is the optimizer's work, unless a module is called there."""
    last = max((index for index, each in enumerate(entries) if each.direction == "backward"), default=len(entries))
    return (
        entries
        if any(each.is_module and each.direction == "forward" for each in entries[last:])
        else entries[: last + 1]
    )
