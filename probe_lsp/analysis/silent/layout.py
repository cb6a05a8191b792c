"""A deep step's graph, with the questions that the rules ask of its shape."""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from probe_lsp.analysis import operators
from probe_lsp.analysis.deep_flow import OPAQUE, PARAMETER
from probe_lsp.trace.records import Graph

# What a node is known by from one step to the next: its site, module and operator. A loop gives several the same.
Key = tuple[int, str, str]
# For a trace that shows no parameters.
_WEIGHTED = ("linear", "conv", "embedding", "norm", "rnn", "lstm", "gru")
_HAND_ON = ("drop", "pool", "mean", "add", "interpolate", "layer_norm", "rms_norm")
_LONGEST_WAY_TO_A_LAYER = 4


class Layout:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.ops = [operators.canonical(node.op.removeprefix(OPAQUE)).lower() for node in graph.nodes]
        self.inputs = [[each for each in node.inputs if type(each) is int] for node in graph.nodes]
        self.users: list[list[int]] = [[] for _ in graph.nodes]
        self._with_op: dict[str, list[int]] = {}
        for node, inputs in enumerate(self.inputs):
            self._with_op.setdefault(self.ops[node], []).append(node)
            for each in inputs:
                self.users[each].append(node)

    def key(self, node: int) -> Key:
        return self.nodes[node].site, self.nodes[node].module, self.ops[node]

    def size(self, node: int) -> int:
        return math.prod(self.nodes[node].shape)

    def numbers(self, node: int) -> list[float]:
        return [each for each in self.nodes[node].inputs if type(each) is float]

    def with_op(self, family: Collection[str]) -> list[int]:
        return sorted(node for op in family for node in self._with_op.get(op, ()))

    def source(self, node: int) -> int:
        """The node that computed these values, before any views and casts."""
        while len(self.inputs[node]) == 1 and operators.only_moves(self.ops[node]):
            node = self.inputs[node][0]
        return node

    def consumers(self, node: int) -> Iterator[int]:
        """The nodes that compute with these values, after any views and casts."""
        pending, seen = [node], {node}
        while pending:
            for user in self.users[pending.pop()]:
                if user not in seen:
                    seen.add(user)
                    if operators.only_moves(self.ops[user]):
                        pending.append(user)
                    else:
                        yield user

    def downstream(self, nodes: Iterable[int]) -> set[int]:
        """These, and all that is computed from them."""
        found = set(nodes)
        for node in range(min(found, default=len(self.nodes)), len(self.nodes)):
            if not found.isdisjoint(self.inputs[node]):
                found.add(node)
        return found

    def upstream(self, nodes: Iterable[int]) -> set[int]:
        """These, and all that they are computed from."""
        found = set(nodes)
        for node in range(max(found, default=0), 0, -1):
            if node in found:
                found.update(self.inputs[node])
        return found

    @cached_property
    def halves(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.dtype == "float16"]

    @cached_property
    def layers(self) -> dict[int, list[int]]:
        """The nodes that compute with parameters, in order, each with those parameters."""
        layers: dict[int, list[int]] = {}
        for parameter in self.with_op([PARAMETER]):
            for node in self.consumers(parameter):
                layers.setdefault(node, []).append(parameter)
        if not layers:
            return {node: [] for node, op in enumerate(self.ops) if any(part in op for part in _WEIGHTED)}
        return dict(sorted(layers.items()))

    @cached_property
    def before_layers(self) -> set[int]:
        """The layers, and all that goes into them. The rest is the loss, or a metric."""
        return self.upstream(self.layers)

    def layer_before(self, node: int, depth: int = _LONGEST_WAY_TO_A_LAYER) -> int | None:
        """The layer whose output this is, be it in a sum with another."""
        node = self.source(node)
        if node in self.layers:
            return node
        is_sum = self.ops[node] == "add" and len(self.inputs[node]) == 2
        if depth and (is_sum or "drop" in self.ops[node] or "pool" in self.ops[node]):
            found = (self.layer_before(each, depth - 1) for each in self.inputs[node])
            return next((each for each in found if each is not None), None)
        return None

    def feeds_a_layer(self, node: int, depth: int = _LONGEST_WAY_TO_A_LAYER) -> bool:
        """Whether it is a hidden value of a model, and not its output or a gate."""
        if node in self.graph.outputs or not depth:
            return False
        return any(
            user in self.layers or (self._hands_on(user) and self.feeds_a_layer(user, depth - 1))
            for user in self.users[node]
        )

    def is_attention(self, node: int) -> bool:
        """Whether a softmax's result weighs values."""
        return any(
            self.is_attention(user) if "drop" in self.ops[user] else self.ops[user] in ("matmul", "einsum")
            for user in self.consumers(node)
        )

    def _hands_on(self, node: int) -> bool:
        return operators.only_moves(self.ops[node]) or any(part in self.ops[node] for part in _HAND_ON)
