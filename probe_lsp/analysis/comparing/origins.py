"""Where a difference begins that lasts."""

from collections.abc import Iterator
from functools import cached_property

from probe_lsp.analysis.comparing.distance import BITS_ONLY, FLOAT32
from probe_lsp.analysis.comparing.forward import GAIN, Forward

# Below this, no bfloat16 is involved.
FINE_ALLOWANCE = 0.01
_BLIND_TO_A_SHIFT = ("softmax", "log_softmax", "cross_entropy", "layer_norm", "batch_norm", "group_norm")


class Origins:
    def __init__(self, forward: Forward) -> None:
        self._forward, self._verdicts, self._alignment = forward, forward.verdicts, forward.alignment
        self._theirs, self._ours = forward.alignment.reference, forward.alignment.target

    def __iter__(self) -> Iterator[int]:
        """In order, the pairs whose inputs agree and whose difference is not undone by later calls."""
        for node, verdict in self._verdicts.items():
            if verdict.is_origin and node in self._forward.consequential and self._lasts(node):
                yield self._first_bits(node)

    @cached_property
    def _dependants(self) -> dict[int, list[int]]:
        dependants: dict[int, list[int]] = {node: [] for node in self._verdicts}
        for node in self._verdicts:
            for each in self._alignment.upstream(node).pairs:
                dependants[each].append(node)
        return dependants

    def _lasts(self, origin: int) -> bool:
        """A rewritten formula differs in between and agrees again. A small change may sink below the allowance."""
        spread, edge, pending = {origin}, set(), [origin]
        while pending:
            for node in self._dependants[pending.pop()]:
                if self._verdicts[node].is_explained:
                    edge.add(node)
                elif node not in spread:
                    spread.add(node)
                    pending.append(node)
        if any(self._verdicts[node].differs for node in spread & self._forward.results):
            return True
        verdict, upstream = self._verdicts[origin], self._alignment.upstream(origin)
        least = 0 if verdict.arguments else GAIN * FLOAT32
        edge = {node for node in edge if self._verdicts[node].error > least and node in self._forward.consequential}
        edge |= spread & self._forward.results
        is_rewritten = (
            self._forward.is_edited(origin) or upstream.is_rewired or bool(self._alignment.calls_between(origin))
        )
        is_clear = not verdict.given or (is_rewritten and verdict.error > 2 * verdict.allowed)
        if is_clear and any(self._dilutes(node, spread) for node in edge):
            return True
        # A later call may be allowed more than the origin was, without having undone anything.
        least = max(verdict.error / 4, 2 * verdict.allowed)
        if (
            not verdict.given
            and verdict.allowed < FINE_ALLOWANCE
            and any(self._verdicts[node].error > least for node in edge)
        ):
            return True
        is_changed = verdict.arguments or (is_clear and (is_rewritten or not self._ours.is_learnt[origin]))
        later = (spread | edge) - {origin}
        return bool(edge and is_changed) and not any(self._may_undo(node, origin) for node in later)

    def _dilutes(self, node: int, spread: set[int]) -> bool:
        """A sum with one differing term cannot undo the difference, as a residual connection does not."""
        upstream = self._alignment.upstream(node)
        is_plain = self._ours.ops[node] == "add" and not (upstream.reference or upstream.target or upstream.is_rewired)
        return is_plain and len(spread.intersection(upstream.pairs)) == 1

    def _may_undo(self, node: int, origin: int) -> bool:
        """Whether the programs differ here too, in another way than at the origin."""
        if self._ours.nodes[node].site == self._ours.nodes[origin].site and self._verdicts[node].arguments:
            return False
        is_shift = self._ours.ops[origin] in ("add", "sub") and self._ours.is_learnt[origin]
        if is_shift and self._ours.ops[node] in _BLIND_TO_A_SHIFT:
            return not self._verdicts[origin].arguments
        has_other_numbers = self._ours.numbers(node) != self._theirs.numbers(self._alignment.theirs[node])
        is_other_call = self._forward.is_edited(node) and self._ours.lines[node] != self._ours.lines[origin]
        return bool(self._alignment.calls_between(node)) or has_other_numbers or is_other_call

    def _first_bits(self, node: int) -> int:
        """Where only a checksum shows that the elements were reordered, the next call is not to blame."""
        while not self._verdicts[node].arguments:
            inputs = (each for each in self._alignment.upstream(node).pairs if each < node)
            earlier = next((each for each in inputs if self._verdicts[each].error == BITS_ONLY), None)
            if earlier is None or self._verdicts[node].given > BITS_ONLY:
                break
            node = earlier
        return node
