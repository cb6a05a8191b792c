"""vanishing-gradient: a gradient that fades, layer after layer, on every way back to the first weights."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise

from probe_lsp.analysis import operators
from probe_lsp.analysis.phrases import number, plural
from probe_lsp.analysis.silent.gains import backward_gains, first_to_account_for
from probe_lsp.analysis.silent.look import Look
from probe_lsp.analysis.silent.signs import Rule, Sign, sign_at, spoken

# Adam often pulls a network out of it in the first few steps.
LOOKS = 12
# One or two layers that start at or near zero are a design. The others must make up this share of the fall.
_SHARE_OF_THE_OTHER_LAYERS = 0.3


class VanishingGradient(Rule):
    def look(self, look: Look) -> Iterator[Sign]:
        layout = look.layout
        layers = [node for node in layout.layers if 0 < look.gradients[node].norm < math.inf]
        # The most that reaches each layer or any before it, so that a weak side branch does not count.
        reaching = list(accumulate((look.gradients[node].norm for node in layers), max))
        limit = reaching[-1] / self.thresholds.vanishing_factor if layers else 0.0
        starved = [node for node, norm in zip(layers, reaching, strict=True) if norm < limit]
        # A recurrent cell learns from its last calls, whatever reaches its first.
        shared = {each for node in layers[len(starved) :] for each in layout.layers[node]} if starved else set()
        if all(not shared.isdisjoint(layout.layers[node]) for node in starved):
            return
        last = layers[reaching.index(reaching[-1])]
        culprit = first_to_account_for(look, ((node, -gain) for node, gain in backward_gains(look, last)))
        falls = sorted(math.log(later / earlier) for earlier, later in pairwise(reaching))
        if culprit is None:
            return
        is_scaled_down = (
            layout.ops[culprit] in ("mul", "div") and layout.numbers(culprit) and layout.nodes[culprit].module
        )
        is_in_one_call = is_scaled_down or layout.ops[culprit] in operators.RECURRENT
        if not is_in_one_call and sum(falls[:-2]) < _SHARE_OF_THE_OTHER_LAYERS * sum(falls):
            return
        first = spoken(layout.nodes[layers[0]].module) or "the first layer"
        sign = sign_at(
            "vanishing-gradient",
            look,
            culprit,
            f"the gradient shrinks {number(reaching[-1] / reaching[0])} times on its way back through "
            f"{plural(layers.index(last), 'layer')}, most of all in {layout.ops[culprit]} here, "
            f"and reaches {first} with a norm of {number(reaching[0] / look.loss_scale)}",
            "add residual connections or normalisation, or use an activation and initialisation that keep the scale",
            LOOKS,
        )
        sign.phase, sign.key = "backward", None
        yield sign
