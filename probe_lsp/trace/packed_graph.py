"""Decoding a graph a slice at a time, or not at all: it may have 100,000 nodes, and each segment repeats it."""

from collections.abc import Generator
from typing import Any, Union, get_args

import msgspec
from msgspec.msgpack import Decoder
from msgspec.structs import force_setattr

from probe_lsp.trace.limits import Many
from probe_lsp.trace.records import Graph, GraphNode, Record

NODES_IN_A_SLICE = 2000
# What either way of unpacking raises for nodes that are damaged.
DAMAGE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_decode_nodes = Decoder(Many[GraphNode]).decode
_split, _decode_node = Decoder(Many[msgspec.Raw]).decode, Decoder(GraphNode).decode


class PackedGraph(Graph, frozen=True, tag="graph"):
    nodes: msgspec.Raw  # type: ignore[assignment]

    def whole(self) -> Graph:
        return Graph(self.id, _decode_nodes(self.nodes), self.calls, self.outputs)

    def unpacked(self) -> Generator[None, None, Graph]:
        """It pauses after each slice."""
        packed, nodes = _split(self.nodes), []
        # Names and shapes of its own would be more than half of a node's memory.
        one = dict[Any, Any]().setdefault
        for start in range(0, len(packed), NODES_IN_A_SLICE):
            for node in map(_decode_node, packed[start : start + NODES_IN_A_SLICE]):
                for field in ("op", "module", "dtype", "shape"):
                    value = getattr(node, field)
                    force_setattr(node, field, one(value, value))
                nodes.append(node)
            yield
        return Graph(self.id, nodes, self.calls, self.outputs)


WITH_PACKED_GRAPHS: Any = Union[*(PackedGraph if each is Graph else each for each in get_args(Record))]
