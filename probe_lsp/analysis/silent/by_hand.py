"""stale-gradient, no-update and lost-update in a loop that has no optimizer, and writes its updates out."""

import re
from collections.abc import Hashable

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.analysis.silent.signs import Rule, Sign, names_of, sign_at
from probe_lsp.analysis.silent.wiring import LEAST_STALE_STEPS

_UPDATES = operators.family("sub add addcdiv addcmul")
_IN_PLACE = re.compile(r"__i|.*[^_]_$")


class UpdatesByHand(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_moves: dict[Hashable, int] = {}

    def look(self, look: Look) -> list[Sign] | None:
        updates = {each: node for each in look.trained if not look.updaters and (node := _update_of(look, each))}
        # Under accumulation, only a step that follows an update must begin with cleared gradients.
        stale = [each for each in updates if each.stats.stale and self._last_moves.get(each.key) == look.step - 1]
        self._last_moves |= {each.key: look.step for each in look.trained if each.has_moved}
        if stale:
            what = f"this update applies earlier steps' gradients again: nothing cleared that of {names_of(stale)}"
            sign = sign_at("stale-gradient", look, updates[stale[0]], what, "set each .grad to None after the update")
            sign.looks = LEAST_STALE_STEPS
        elif updates and not any(each.key in self._last_moves for each in updates):
            still, node = list(updates), next(iter(updates.values()))
            what = f"this update leaves {names_of(still)} as before"
            if _IN_PLACE.match(look.layout.nodes[node].op) and still[0].weight.dtype in ("bfloat16", "float16"):
                what += f": 100% of it rounds away in {still[0].weight.dtype}"
                sign = sign_at("lost-update", look, node, what, "keep the weights in float32")
            else:
                sign = sign_at("no-update", look, node, what, "change the weight in place, as in p -= rate * p.grad")
            sign.patient = True
        else:
            return []
        sign.phase, sign.is_structural = "update", True
        return [sign]


def _update_of(look: Look, each: Trained) -> int | None:
    """A sum with the weight, outside the model and without a gradient."""
    layout = look.layout
    for node in layout.consumers(each.node) if each.node is not None and each.stats.gradient > 0 else ():
        is_apart = not (layout.nodes[node].module or look.has_gradient(node))
        if is_apart and layout.ops[node] in _UPDATES and layout.nodes[node].shape == each.weight.shape:
            return node
    return None
