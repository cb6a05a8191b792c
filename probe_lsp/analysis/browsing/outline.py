"""The rows of the tree that are unfolded, in order, and finding one's way among all of them."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from probe_lsp.analysis.browsing.branches import Branch
from probe_lsp.analysis.browsing.moment import Item, Moment
from probe_lsp.analysis.browsing.series import Floats, Indexes
from probe_lsp.analysis.history import op_name
from probe_lsp.analysis.phrases import short_place
from probe_lsp.trace.records import Site

# What to sort by, the lowest first: a key for each branch, and one for each call.
Keys = tuple[Floats, Floats]
Calls = Literal["all", "of leaves", "none"]


class Outline:
    """Siblings stand in the order in which they ran, unless there are keys."""

    def __init__(self, moment: Moment, unfolded: set[int], keys: Keys | None, calls: Calls) -> None:
        self._moment, self._unfolded, self._keys, self._listed = moment, unfolded, keys, calls
        self.rows: list[Item] = []
        self._branch_rows: dict[int, int] = {}
        roots = moment.branches.roots
        self._add(self._ordered(roots if len(self._calls(roots[0])) else roots[1:], np.empty(0, np.intp)))

    def row_of(self, item: Item) -> int:
        """For a call that is not listed, that of its module."""
        if isinstance(item, Branch):
            return self._branch_rows.get(item.index, 0)
        owner = self.row_of(self._moment.owner(item))
        try:
            return self.rows.index(item, owner)
        except ValueError:
            return owner

    def size_of(self, branch: Branch) -> int:
        """How many rows unfolding it adds."""
        return len(branch.children) + len(self._calls(branch))

    def filling(self, rows: int, opens_folds: bool) -> set[int]:
        """The branches to unfold, level by level, to fill about so many rows. An only child is always shown."""
        level, unfolded = self._moment.branches.roots[1:] or self._moment.branches.roots, set[int]()
        room = rows - len(self._moment.branches.roots)
        while level:
            room -= sum(map(self.size_of, level))
            if room < 0 and unfolded:
                level = [each for each in level if each.is_fold or self.size_of(each) == 1]
            unfolded.update(each.index for each in level)
            level = [c for each in level for c in each.children if c.children and (opens_folds or not c.is_fold)]
        return unfolded

    def _calls(self, branch: Branch) -> Indexes:
        is_listed = self._listed == "all" or (self._listed == "of leaves" and not branch.children)
        return self._moment.placement.roll_up.members(branch)[: None if is_listed else 0]

    def _add(self, items: tuple[list[Item], list[int]]) -> None:
        siblings, branch_places = items
        start = 0
        for place in branch_places:
            branch = siblings[place]
            self.rows += siblings[start : (start := place + 1)]
            if isinstance(branch, Branch):
                self._branch_rows[branch.index] = len(self.rows) - 1
                if branch.index in self._unfolded:
                    self._add(self._ordered(branch.children, self._calls(branch)))
        self.rows += siblings[start:]

    def _ordered(self, branches: list[Branch], calls: Indexes) -> tuple[list[Item], list[int]]:
        """The siblings, and the places of the branches among them."""
        indexes, placement = [each.index for each in branches], self._moment.placement
        times = placement.first[indexes]
        # What is outside modules comes last, like the loss.
        if branches[:1] == self._moment.branches.roots[:1]:
            times = np.where(np.array(indexes) == 0, len(placement.nodes), times)
        order = np.argsort(np.concatenate([times, calls]), kind="stable")
        if self._keys:
            keys = np.concatenate([self._keys[0][indexes], self._keys[1][calls]])
            order = order[np.argsort(keys[order], kind="stable")]
        siblings: list[Item] = np.concatenate([np.zeros(len(branches), np.intp), calls])[order].tolist()
        places: list[int] = np.flatnonzero(order < len(branches)).tolist()
        for place in places:
            siblings[place] = branches[order[place]]
        return siblings, places


def matches(moment: Moment, text: str, sites: Mapping[int, Site]) -> tuple[list[Branch], list[int]]:
    """The modules with the text in their path or class, and the calls with it in their operator or `file:line`."""
    text, placement = text.casefold(), moment.placement

    def has_it(branch: Branch | None) -> bool:
        return branch is not None and text in branch.path.casefold()

    def is_there(site: Site) -> bool:
        return any(text in short_place(place).casefold() for place in (site.user, site.library) if place)

    modules = (each for each in moment.branches.all[: placement.branch_count] if each.module)
    branches = [each for each in modules if text in each.kind.casefold() or (has_it(each) and not has_it(each.parent))]
    is_match = placement.with_op(lambda op: text in op.casefold() or text in op_name(op).casefold())
    if ":" in text or ".py" in text:
        is_match |= placement.at_sites([site.id for site in sites.values() if is_there(site)])
    return branches, np.flatnonzero(is_match).tolist()


def next_among(
    moment: Moment, found: tuple[Sequence[Branch], Sequence[int]], start: Item | None, direction: int
) -> Item | None:
    """In the order in which they ran, and around the end. The calls must be in order."""

    def time(item: Item) -> tuple[int, float]:
        return (int(moment.placement.first[item.index]), item.index) if isinstance(item, Branch) else (item, np.inf)

    now, (branches, calls) = (-1, 0.0) if start is None else time(start), found
    near = bisect.bisect_left(calls, now[0])
    candidates: list[Item] = [*branches, *calls[max(near - 1, 0) : near + 2], *calls[:1], *calls[-1:]]
    candidates.sort(key=time, reverse=direction < 0)
    ahead = (each for each in candidates if (time(each) > now if direction > 0 else time(each) < now))
    return next(ahead, next(iter(candidates), None))
