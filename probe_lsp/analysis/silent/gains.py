"""How much each line of a model magnifies the values that pass forward and the gradients that pass back."""

import math
from collections.abc import Iterable, Iterator

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent.look import Look

# Their large values are masks.
MASKING = operators.family("masked_fill where full full_like fill")


def forward_gains(look: Look, last: int) -> Iterator[tuple[int, float]]:
    """Nodes up to `last`, each with the logarithm of its output's size for its largest input's."""
    layout = look.layout
    for node in range(last + 1):
        sizes = [look.rms(each) for each in layout.inputs[node] if "float" in layout.nodes[each].dtype]
        largest = max((size for size in sizes if size > 0), default=0.0)
        if largest and look.has_gradient(node) and 0 < look.rms(node) < math.inf and layout.ops[node] not in MASKING:
            yield node, math.log(look.rms(node) / largest)


def backward_gains(look: Look, last: int) -> Iterator[tuple[int, float]]:
    """Likewise, of the gradient that a node passes on for the one that it gets."""
    for node in range(last):
        user = sender_of_gradient(look, node)
        if user is not None and user <= last and 0 < look.gradients[node].norm < math.inf:
            yield user, math.log(look.gradients[node].norm / look.gradients[user].norm)


def sender_of_gradient(look: Look, node: int) -> int | None:
    """Of the calls that use a node, the likeliest to have made its gradient what it is."""
    layout = look.layout
    users = [each for each in layout.users[node] if 0 < look.gradients[each].norm < math.inf]
    users = users or [each for each in layout.consumers(node) if 0 < look.gradients[each].norm < math.inf]
    return max(users, key=lambda each: look.gradients[each].norm, default=None)


def first_to_account_for(look: Look, gains: Iterable[tuple[int, float]]) -> int | None:
    """The first node of the first site that, over all its calls, gains at least half as much as any other."""
    totals: dict[int, float] = {}
    nodes: dict[int, list[tuple[int, float]]] = {}
    for node, gain in gains:
        site = look.layout.nodes[node].site
        totals[site] = totals.get(site, 0.0) + gain
        nodes.setdefault(site, []).append((node, gain))
    best = max(totals.values(), default=0.0)
    if best <= 0:
        return None
    calls = next(nodes[site] for site, total in totals.items() if total >= best / 2)
    largest = max(gain for _, gain in calls)
    return next(node for node, gain in calls if gain >= largest / 2)
