"""broadcast: a column against a row, which compares every sample with every other on the way to the loss."""

import re
from collections.abc import Iterator

from probe_lsp.analysis import operators
from probe_lsp.analysis.deep_flow import DATA, PARAMETER
from probe_lsp.analysis.silent.layout import Layout
from probe_lsp.analysis.silent.look import Context, Look
from probe_lsp.analysis.silent.signs import Rule, Sign, sign_at

_ARITHMETIC = operators.family("add sub mul div where minimum maximum")
_LOSSES = operators.family("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss kl_div margin_ranking_loss")
_ELEMENTWISE = _ARITHMETIC | operators.family(
    """abs square pow sqrt neg exp log log1p cosh clamp clip clamp_min clamp_max relu softplus sigmoid logsigmoid tanh
    reciprocal lt le gt ge to float double detach clone contiguous squeeze flatten view reshape"""
)
_NEW_AXIS = re.compile(r", *None *\]|unsqueeze\(|\(-1, *1\)")
_REDUCTIONS = operators.family("mean sum nanmean nansum norm")
# The first deep step misses the calls that came before the model's.
LOOKS = 2
Shape = tuple[int, ...]


class Broadcast(Rule):
    survives_a_fault = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._layout: Layout | None = None
        self._found: list[tuple[int, int, int]] = []
        # Sites where a column has met a row of another length, so that equal lengths there are chance.
        self._rectangular: set[int] = set()

    def look(self, look: Look) -> Iterator[Sign]:
        if look.layout is not self._layout:
            self._rectangular.update(_sites_of_rectangles(look.layout))
            self._layout, self._found = look.layout, _accidents(look, self.context, self._rectangular)
        for node, column, row in self._found:
            long, short = (look.layout.nodes[each].shape for each in (column, row))
            sign = sign_at(
                "broadcast",
                look,
                node,
                f"{look.layout.ops[node]} broadcasts {list(long)} against {list(short)} to "
                f"{list(_broadcast(long, short))}: the loss pairs every sample with every other, not each with its own",
                "give both the same shape, with squeeze or unsqueeze; if pairs are meant, write a[:, None] and b[None]",
            )
            sign.is_structural, sign.looks = True, LOOKS
            if _are_rival_scores(look, node, column, row):
                sign.severity = "info"
            yield sign


def _sites_of_rectangles(layout: Layout) -> Iterator[int]:
    for node in layout.with_op(_ARITHMETIC):
        shape, operands = layout.nodes[node].shape, {layout.nodes[each].shape for each in layout.inputs[node]}
        if len(set(shape) - {1}) == len(shape) == 2 and operands == {(shape[0], 1), shape[1:]}:
            yield layout.nodes[node].site


def _are_rival_scores(look: Look, node: int, column: int, row: int) -> bool:
    """One layer's outputs for two sets of samples, both learning. A ranking loss is sound over all their pairs."""
    layout = look.layout
    first, second = (_weights_behind(layout, each) for each in (column, row))
    is_learnt = _is_learnt(look, column) and _is_learnt(look, row)
    return layout.ops[node] == "sub" and is_learnt and bool(first) and first == second


def _weights_behind(layout: Layout, node: int) -> list[int]:
    """Those of the layer that it comes from, with nothing else mixed in."""
    while node not in layout.layers and layout.inputs[node]:
        if len(layout.inputs[node]) > 1 and not operators.only_moves(layout.ops[node]):
            break
        node = layout.inputs[node][0]
    return layout.layers.get(node, [])


def _accidents(look: Look, context: Context, meant_sites: set[int]) -> list[tuple[int, int, int]]:
    layout = look.layout
    nodes = (node for node in layout.with_op(_ARITHMETIC | _LOSSES) if layout.nodes[node].site not in meant_sites)
    candidates = [(node, *pair) for node in nodes if (pair := _column_and_row(layout, node))]
    doubtful = [each for each in candidates if not _is_deliberate(look, context, *each)]
    # All that is computed from such a broadcast, element by element.
    spread = {node for node, _, _ in doubtful}
    for node in range(min(spread), len(layout.nodes)) if spread else ():
        if layout.ops[node] in _ELEMENTWISE and not spread.isdisjoint(layout.inputs[node]):
            spread.add(node)
    accidents: list[tuple[int, int, int]] = []
    losses: set[int] = set()
    for node, column, row in doubtful:
        ends = _losses_after(look, node, spread)
        if ends and losses.isdisjoint(ends):
            losses |= ends
            accidents.append((node, column, row))
    return accidents


def _column_and_row(layout: Layout, node: int) -> tuple[int, int] | None:
    """Two inputs that hold as many values, one of them with an extra dimension of 1 that shifts the others."""
    inputs = layout.inputs[node]
    for column in inputs if len(inputs) > 1 else ():
        for row in inputs:
            long, short = layout.nodes[column].shape, layout.nodes[row].shape
            if len(long) > len(short) > 0 and _without_ones(long) == _without_ones(short):
                wide = _broadcast(long, short)
                is_result = wide == layout.nodes[node].shape or layout.ops[node] in _LOSSES
                if is_result and _without_ones(wide) != _without_ones(long) and layout.size(row):
                    return column, row
    return None


def _is_deliberate(look: Look, context: Context, node: int, column: int, row: int) -> bool:
    layout = look.layout
    if PARAMETER in (layout.ops[layout.source(column)], layout.ops[layout.source(row)]):
        return True
    if layout.ops[node] in _LOSSES:
        return False
    if _origin(layout, column) == _origin(layout, row):
        return True
    # What ran before the step's first model call may not have been recorded, and then only the text can tell.
    place = context.place_of(layout.nodes[node].site)
    if layout.ops[column] == DATA and place and _NEW_AXIS.search(place.text, place.column - 1):
        return True
    # A vector was stood on end: for this very call, or as one of two sets of scores.
    shapes = [layout.nodes[each].shape for each in layout.inputs[column]]
    if not operators.only_moves(layout.ops[column]) or layout.nodes[row].shape not in shapes:
        return False
    is_on_this_line = context.line_of(layout.nodes[node].site) == context.line_of(layout.nodes[column].site)
    return is_on_this_line or (_is_learnt(look, column) and _is_learnt(look, row))


def _is_learnt(look: Look, node: int) -> bool:
    return look.has_gradient(node) or look.has_gradient(look.layout.source(node))


def _origin(layout: Layout, node: int) -> int:
    """What it is a function of, element by element."""
    while len(inputs := layout.inputs[node]) == 1 and layout.size(inputs[0]) == layout.size(node):
        node = inputs[0]
    return node


def _losses_after(look: Look, start: int, spread: set[int]) -> set[int]:
    """The reductions that the loss takes it through. Empty if anything treats it as the matrix that it is."""
    layout = look.layout
    ends: set[int] = set()
    pending, seen, size = [start], {start}, layout.size(start)
    while pending:
        node = pending.pop()
        op = layout.ops[node]
        others = [each for each in layout.inputs[node] if each not in spread and layout.size(each) == size > 1]
        if others and node != start and layout.size(node) >= size:
            return set()
        if layout.size(node) == 1 and op in _REDUCTIONS | _LOSSES:
            if look.has_gradient(node):
                ends.add(node)
        elif op in _ELEMENTWISE | _REDUCTIONS | _LOSSES and node not in layout.layers:
            pending += [user for user in layout.users[node] if user not in seen]
            seen.update(layout.users[node])
        elif look.has_gradient(node) or any(map(look.has_gradient, layout.consumers(node))):
            return set()
    return ends


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _broadcast(long: Shape, short: Shape) -> Shape:
    return tuple(map(max, long, (1,) * (len(long) - len(short)) + short, strict=False))
