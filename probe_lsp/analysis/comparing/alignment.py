"""Which call of one step is which of another: by module, expression and order first, and then ever more loosely."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import NamedTuple

from probe_lsp.analysis.comparing.names import prefixes, strip
from probe_lsp.analysis.comparing.outline import Outline
from probe_lsp.analysis.deep_flow import OPAQUE, PARAMETER

# Finding the longest common runs takes about so many steps. Beyond that, the nth of a kind goes with the nth.
MOST_CANDIDATE_PAIRS = 1_000_000
_UNSET = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
Key = Callable[[Outline, Sequence[str], int], Hashable]


class Upstream(NamedTuple):
    """The nearest pairs that a pair draws on, by their target nodes, and each side's unpaired nodes on the way."""

    pairs: list[int]
    reference: list[int]
    target: list[int]
    # Whether the two sides draw on different pairs, or on the same ones in another order.
    is_rewired: bool


class Alignment:
    def __init__(self, reference: Outline, target: Outline) -> None:
        self.reference, self.target = reference, target
        self.theirs: dict[int, int] = {}
        self.ours: dict[int, int] = {}
        sides = (reference, target)
        wrappers = prefixes(*({*side.modules} - {""} for side in sides))
        self._paths = [
            [strip(each, prefix) for each in side.modules] for side, prefix in zip(sides, wrappers, strict=True)
        ]
        if not all(map(any, self._paths)):
            self._paths = [[""] * len(side.nodes) for side in sides]
        self.upstream = cache(self._upstream)
        self._pair_calls()
        self._pair_results()
        self._pair_strangers()

    def calls_between(self, node: int) -> list[str]:
        """The operators, other than casts, that only one side has on the way to a pair."""
        upstream = self.upstream(node)
        sides = (self.reference, upstream.reference), (self.target, upstream.target)
        return [side.ops[each] for side, own in sides for each in own if side.is_call(each) and side.ops[each] != "to"]

    def _pair_calls(self) -> None:
        # The gradient tells a training pass from an extra evaluation of the same model.
        self._match(lambda side, paths, n: (paths[n], side.ops[n], side.expressions[n], side.has_gradient[n]))
        self._match(lambda side, paths, n: (paths[n], side.ops[n], side.expressions[n]))
        self._match(lambda side, paths, n: (paths[n], side.ops[n], side.lines[n]))
        self._match_between_pairs(lambda side, paths, n: (paths[n], side.ops[n], side.nodes[n].shape))

    def _pair_results(self) -> None:
        """What a module returns is the same thing, however it was computed."""
        for theirs, ours in (
            (self.reference.outputs, self.target.outputs),
            (self.reference.losses, self.target.losses),
        ):
            self._pair_by_shape(theirs, ours)
        exits = [_exits(side, paths) for side, paths in zip((self.reference, self.target), self._paths, strict=True)]
        for path, calls in exits[1].items():
            if len(calls) == len(exits[0].get(path, ())):
                for theirs, ours in zip(exits[0][path], calls, strict=True):
                    self._pair_exits(theirs, ours)

    def _pair_exits(self, theirs: list[int], ours: list[int]) -> None:
        """A dumped module's outputs are nodes of their own. Of a module's calls, the last of each shape is taken."""
        shapes = [self.reference.nodes[each].shape for each in theirs], [self.target.nodes[each].shape for each in ours]
        wanted = {shapes[0][-1], shapes[1][-1]} if shapes[0][-1] == shapes[1][-1] else set()
        for side, nodes in ((self.reference, theirs), (self.target, ours)):
            wanted.update(side.nodes[each].shape for each in nodes[-3:] if side.ops[each].startswith(OPAQUE))
        last = dict(zip(shapes[0], theirs, strict=True)), dict(zip(shapes[1], ours, strict=True))
        for shape in wanted & last[0].keys() & last[1].keys():
            self._pair(last[0][shape], last[1][shape])

    def _pair_strangers(self) -> None:
        """Data and weights go by the calls that use them, and else by their shapes."""
        for ours, theirs in sorted(self.theirs.items()):
            given = self.reference.inputs[theirs], self.target.inputs[ours]
            for one, other in zip(*given, strict=True) if len(given[0]) == len(given[1]) else ():
                is_alike = not self.target.is_call(other) and self.reference.ops[one] == self.target.ops[other]
                if is_alike or self._is_dumped_input(one, other, ours):
                    self._pair(one, other)
        left = [[n for n in self._unpaired(side) if not side.is_call(n)] for side in (self.reference, self.target)]
        self._match_among(
            lambda side, paths, n: (side.ops[n], side.nodes[n].shape, paths[n] * (side.ops[n] == PARAMETER)), *left
        )

    def _is_dumped_input(self, one: int, other: int, user: int) -> bool:
        """What a dump has only as an input is a weight or a call's result in a trace."""
        theirs, ours = self.reference, self.target
        if theirs.is_imported == ours.is_imported or theirs.nodes[one].shape != ours.nodes[other].shape:
            return False
        sides = [(theirs, one, self.theirs[user]), (ours, other, user)]
        (dump, dumped, call), (trace, traced, own) = sides if theirs.is_imported else sides[::-1]
        is_inner = trace.is_call(traced) and trace.modules[traced] == trace.modules[own]
        return not dump.is_call(dumped) and not (is_inner and dump.ops[call].startswith(OPAQUE))

    def _pair_by_shape(self, theirs: list[int], ours: list[int]) -> None:
        if not self.theirs.keys() >= set(ours):
            left = (
                [each for each in theirs if each not in self.ours],
                [each for each in ours if each not in self.theirs],
            )
            self._match_among(lambda side, _, n: side.nodes[n].shape, *left)

    def _pair(self, theirs: int, ours: int) -> None:
        if theirs not in self.ours and ours not in self.theirs:
            self.ours[theirs], self.theirs[ours] = ours, theirs

    def _unpaired(self, side: Outline) -> list[int]:
        paired = self.ours if side is self.reference else self.theirs
        return [n for n, op in enumerate(side.ops) if n not in paired and n not in side.scaling and op not in _UNSET]

    def _unpaired_calls(self, side: Outline) -> list[int]:
        return [node for node in self._unpaired(side) if side.is_call(node)]

    def _match(self, key: Key) -> None:
        """A second pass finds the statements that were moved."""
        for _ in range(2):
            self._match_among(key, self._unpaired_calls(self.reference), self._unpaired_calls(self.target))

    def _match_between_pairs(self, key: Key) -> None:
        """Only calls that follow the same pair: a weak key would find a match anywhere."""
        gaps: dict[int, tuple[list[int], list[int]]] = {}
        for which, (side, paired) in enumerate(((self.reference, self.ours), (self.target, self.theirs))):
            anchors = sorted(paired)
            for node in self._unpaired_calls(side):
                before = anchors[position - 1] if (position := bisect.bisect(anchors, node)) else -1
                gaps.setdefault(before if which else self.ours.get(before, -1), ([], []))[which].append(node)
        for theirs, ours in gaps.values():
            self._match_among(key, theirs, ours)

    def _match_among(self, key: Key, theirs: list[int], ours: list[int]) -> None:
        if theirs and ours:
            one = [key(self.reference, self._paths[0], node) for node in theirs]
            for a, b in _common(one, [key(self.target, self._paths[1], node) for node in ours]):
                self._pair(theirs[a], ours[b])

    def _upstream(self, ours: int) -> Upstream:
        their_pairs, their_own = _nearest(self.reference, self.theirs[ours], self.ours)
        our_pairs, our_own = _nearest(self.target, ours, self.theirs)
        their_pairs = [self.ours[each] for each in their_pairs]
        return Upstream([*dict.fromkeys(our_pairs + their_pairs)], their_own, our_own, their_pairs != our_pairs)


def _nearest(side: Outline, node: int, paired: dict[int, int]) -> tuple[list[int], list[int]]:
    pairs, own, seen, pending = [], [], set(), side.inputs[node][::-1]
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            if each in paired:
                pairs.append(each)
            else:
                own.append(each)
                pending += side.inputs[each][::-1]
    return pairs, sorted(own)


def _exits(side: Outline, paths: Sequence[str]) -> dict[str, list[list[int]]]:
    """For each module, the calls made in each of its own calls. Inner modules come before outer ones."""
    runs: dict[str, list[list[int]]] = {}
    previous: list[str] = []
    for node, path in enumerate(paths):
        if side.is_call(node):
            parts = path.split(".") if path else []
            around = [".".join(parts[: end + 1]) for end in range(len(parts))]
            for each in around:
                if each not in previous:
                    runs.setdefault(each, []).append([])
                runs[each][-1].append(node)
            previous = around
    return dict(sorted(runs.items(), key=lambda item: -item[0].count(".")))


def _common(one: list[Hashable], other: list[Hashable]) -> Iterable[tuple[int, int]]:
    if one == other:
        return ((each, each) for each in range(len(one)))
    counts = Counter(other)
    if math.fsum(counts[each] for each in one) > MOST_CANDIDATE_PAIRS:
        places = {key: place for place, key in enumerate(_counted(other))}
        return ((place, places[key]) for place, key in enumerate(_counted(one)) if key in places)
    blocks = SequenceMatcher(None, one, other, autojunk=False).get_matching_blocks()
    return ((a + offset, b + offset) for a, b, size in blocks for offset in range(size))


def _counted(keys: list[Hashable]) -> Iterator[Hashable]:
    counts: Counter[Hashable] = Counter()
    for key in keys:
        counts[key] += 1
        yield key, counts[key]
