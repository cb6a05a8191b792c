"""A deep step's graph as a comparison reads it: what each node is called, what it uses, and which are results."""

import re
from collections.abc import Iterator
from functools import cached_property

from probe_lsp.analysis.comparing.names import bare
from probe_lsp.analysis.comparing.trails import Taken
from probe_lsp.analysis.deep_flow import CHANGED, DATA, OPAQUE, PARAMETER
from probe_lsp.analysis.operators import canonical
from probe_lsp.trace.records import Location, Site

STRANGERS = (DATA, PARAMETER, CHANGED)
_NOISE = re.compile(r"""\s+#[^"']*$|\s""")
_RANDOM = re.compile(r"rand|dropout|^normal$|bernoulli|nomial|^poisson$|uniform|exponential|gumbel|rrelu|cauchy")
_CASTS = dict.fromkeys(("float", "double", "bfloat16", "type", "cpu", "cuda"), "to")


def place_of(site: Site | None) -> Location | None:
    """Where the expression itself is."""
    return (site.library or site.user) if site else None


def line_text(site: Site | None) -> str:
    place = place_of(site)
    return _NOISE.sub("", place.text) if place else ""


def expression_text(site: Site | None) -> str:
    place = place_of(site)
    if place is None:
        return ""
    return _NOISE.sub("", place.text[place.column - 1 : place.end_column - 1 if place.end_line == place.line else None])


def op_name(op: str) -> str:
    """One name for `x + y`, `x.add_(y)` and `torch.add`."""
    name = op if op in STRANGERS or op.startswith(OPAQUE) else canonical(op)
    return _CASTS.get(name, name)


def draws_at_random(op: str) -> bool:
    return bool(_RANDOM.search(op))


class Outline:
    """It holds for every step with the same graph, and is made from the first of them."""

    def __init__(self, taken: Taken) -> None:
        self.graph, self.nodes, self.is_imported = taken.graph, taken.nodes, taken.trail.is_imported
        names = {op: op_name(op) for op in {node.op for node in self.nodes}}
        paths = {each: "" if each in taken.trail.roots else bare(each) for each in {node.module for node in self.nodes}}
        sites = {site: taken.trail.sites.get(site) for site in {node.site for node in self.nodes}}
        texts = {number: (expression_text(site), line_text(site)) for number, site in sites.items()}
        self.ops = [names[node.op] for node in self.nodes]
        self.modules = [paths[node.module] for node in self.nodes]
        self.expressions = [texts[node.site][0] for node in self.nodes]
        self.lines = [texts[node.site][1] for node in self.nodes]
        self.inputs = [
            [each for each in node.inputs if type(each) is int and 0 <= each < number]
            for number, node in enumerate(self.nodes)
        ]
        self.has_gradient = [row.nan == row.nan for row in taken.gradients]
        if self.is_imported:
            self._bridge_omitted_calls(taken)
        self.outputs = [each for each in (self.graph.outputs if self.graph else ()) if 0 <= each < len(self.nodes)]
        self.scaling = self._loss_scaling(taken)

    def numbers(self, node: int) -> list[float]:
        return [each for each in self.nodes[node].inputs if type(each) is float]

    def is_call(self, node: int) -> bool:
        return self.ops[node] not in STRANGERS

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for node, inputs in enumerate(self.inputs):
            for each in inputs:
                users[each].append(node)
        return users

    @cached_property
    def is_learnt(self) -> list[bool]:
        """For each node, whether it is a weight or follows from one."""
        learnt: list[bool] = []
        for node, op in enumerate(self.ops):
            is_source = op == PARAMETER or op.startswith(OPAQUE) or self.has_gradient[node]
            learnt.append(is_source or any(learnt[each] for each in self.inputs[node]))
        return learnt

    @cached_property
    def losses(self) -> list[int]:
        """The scalars from which backward passes began."""
        trained = [node for node, has in enumerate(self.has_gradient) if has and node not in self.scaling]
        inner = self.ancestors([each for node in trained for each in self.inputs[node]])
        return [node for node in trained if node not in inner and not self.nodes[node].shape]

    def ancestors(self, nodes: list[int]) -> set[int]:
        """With the nodes themselves."""
        found, pending = set(nodes), list(nodes)
        while pending:
            new = set(self.inputs[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def _bridge_omitted_calls(self, taken: Taken) -> None:
        """A dump lacks views and casts, whose results then look like data, and what a module does between its parts."""
        by_range: dict[tuple[float, float], int] = {}
        last = None
        for node, seen in enumerate(taken.values):
            if self.ops[node] == DATA and "float" in seen.dtype and last is not None:
                self.inputs[node] = [by_range.get(seen.stats[:2], last)]
            elif self.is_call(node):
                last = by_range[seen.stats[:2]] = node
                if self.ops[node].startswith(OPAQUE):
                    self.inputs[node] = [*self.inputs[node], *self._parts_of(node)]

    def _parts_of(self, node: int) -> Iterator[int]:
        module = self.modules[node]
        for each in filter(self.is_call, reversed(range(node))):
            if self.modules[each] == module or not self.modules[each].startswith(f"{module}." if module else ""):
                return
            yield each

    def _loss_scaling(self, taken: Taken) -> set[int]:
        """A gradient scaler's factor and its products, which differ between runs by design."""
        scaling: set[int] = set()
        for node, seen in enumerate(taken.values if taken.step.loss_scale else ()):
            is_factor = not seen.shape and seen.stats.max == taken.step.loss_scale and not self.has_gradient[node]
            if is_factor or not scaling.isdisjoint(self.inputs[node]):
                scaling.add(node)
        return scaling
