"""Where, and why, the way from a weight to the loss carries no gradient."""

from typing import Literal, NamedTuple

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent.layout import Layout
from probe_lsp.analysis.silent.look import Look, Trained

Kind = Literal["checkpoint", "detached", "discrete", "drawn", "no_grad", "zero", "dropped", "unused"]
_DETACHES = operators.family("detach data")
_DRAWS = operators.family("normal bernoulli poisson")


class Cut(NamedTuple):
    """Why no gradient comes, the node to show, and the node that is common to the weights with the same cause."""

    kind: Kind
    node: int | None = None
    common: int | None = None


class Cuts:
    def __init__(self, look: Look) -> None:
        self._look = look
        self._ways, self._attached_ways = (_ways_to_a_gradient(look, attached) for attached in (False, True))

    def of(self, each: Trained) -> Cut | None:
        """None if the loss does not depend on the weight."""
        look, layout = self._look, self._look.layout
        # Zeros came by a way that nothing cuts.
        has_zeros = each.stats.gradient == 0
        if each.node is None:
            # The calls inside it are not seen.
            cut_off = (node for node in layout.with_op(["checkpoint"]) if not look.has_gradient(node))
            checkpoint = next(cut_off, None)
            cut = Cut("unused") if checkpoint is None else Cut("checkpoint", checkpoint, checkpoint)
            return None if has_zeros else cut
        path, onward = [each.node], self._attached_ways if has_zeros else self._ways
        while path[-1] in onward:
            path.append(onward[path[-1]])
        if len(path) == 1:
            return self._dead_end(each.node)
        for node in path[1:-1]:
            if kind := _breaks(layout, node):
                return Cut(kind, node, node)
            if layout.ops[node] in _DRAWS:
                return Cut("drawn", node, node)
        if not has_zeros:
            layers = [node for node in path[:-1] if node in layout.layers] or path[1:]
            # A derivative of the output, as in a physics loss, passes through the last layer and leaves out its bias.
            return None if look.has_gradient(layers[0]) else Cut("no_grad", layers[-1], path[-1])
        # A gradient that reaches the layer and still sums to 0 is in the mathematics, as for a critic's last bias.
        zeros = [node for node in path if look.has_gradient(node) and not look.gradients[node].norm > 0]
        return Cut("zero", path[-1], path[-1]) if zeros else None

    def _dead_end(self, start: int) -> Cut | None:
        layout, path = self._look.layout, [start]
        while layout.users[path[-1]]:
            path.append(layout.users[path[-1]][-1])
        layers = [node for node in path if node in layout.layers] or path
        if self._look.has_gradient(layers[0]):
            return None
        detach = next((node for node in path if layout.ops[node] in _DETACHES), None)
        return Cut("dropped", layers[-1], path[-1]) if detach is None else Cut("detached", detach, detach)


def _breaks(layout: Layout, node: int) -> Kind | None:
    if layout.ops[node] in _DETACHES:
        return "detached"
    return None if "float" in layout.nodes[node].dtype or "complex" in layout.nodes[node].dtype else "discrete"


def _ways_to_a_gradient(look: Look, attached: bool) -> dict[int, int]:
    """For each node without a gradient other than 0, its next on a way to one that has."""
    onward: dict[int, int] = {}
    for node in reversed(range(len(look.layout.nodes))):
        if (node in onward or look.gradients[node].norm > 0) and not (attached and _breaks(look.layout, node)):
            for each in look.layout.inputs[node]:
                if not look.gradients[each].norm > 0:
                    onward[each] = node
    return onward
