"""What the user is looking at, which all views share: a run, a step, and a module or call."""

import time
from pathlib import Path

from probe_lsp.analysis.browsing.branches import Branch
from probe_lsp.analysis.browsing.moment import Item, Moment
from probe_lsp.analysis.browsing.opened import Opened
from probe_lsp.trace.records import Finding
from probe_tui.lines import SIGNS
from probe_tui.plot import Axis

FEWEST_STEPS_IN_SIGHT = 8
SECONDS_FOR_A_KEY = 0.06


class Focus:
    def __init__(self, opened: Opened, reference: Path | None) -> None:
        self.opened, self.reference = opened, reference
        # None follows the run.
        self.step: int | None = None
        self.item: Item | None = None
        self.steps_in_sight: int | None = None
        # A finding whose call the tree is to show, as soon as its step has been read.
        self.sought: Finding | None = None
        self._busy_until = 0.0

    def make_way(self) -> None:
        """Leave the next moments to the user's key."""
        self._busy_until = time.monotonic() + SECONDS_FOR_A_KEY

    def seconds_to_wait(self) -> float:
        """For any work in the background."""
        return max(0.0, self._busy_until - time.monotonic())

    def moment(self) -> Moment:
        return self.opened.course.moment(self.step)

    def selection(self, moment: Moment) -> Item:
        """The item as this step and rank have it, or else the first model."""
        item, branches = self.item, moment.branches
        if isinstance(item, Branch):
            is_same = item.index < len(branches.all) and branches.all[item.index].path == item.path
            return branches.all[item.index] if is_same else branches.at(item.path)
        return item if item is not None and item < len(moment.placement.nodes) else branches.roots[:2][-1]

    def all_steps(self) -> tuple[int, int]:
        course, newest = self.opened.course, self.opened.run.last_step
        known = [*course.loss.points.steps[:1], *(each.step for each in course.deep_steps[:1] + course.deep_steps[-1:])]
        known += [each.number for each in (course.last_step, newest) if each]
        return int(min(known, default=0)), int(max(known, default=0))

    def axis(self) -> Axis:
        first, last = self.all_steps()
        if self.steps_in_sight and self.steps_in_sight < last - first:
            middle = last if self.step is None else self.step
            first = max(first, min(middle - self.steps_in_sight // 2, last - self.steps_in_sight))
            last = first + self.steps_in_sight
        # Where findings share a column, the worst is drawn last.
        marks = {each.step: SIGNS[each.severity] for each in reversed(self.opened.report.findings)}
        return Axis(first, last, self.step, marks)

    def go_to(self, step: int) -> None:
        first, last = self.all_steps()
        self.step = max(first, min(step, last))

    def move(self, direction: int, columns: int) -> None:
        """By a column of a plot, and at least by a step."""
        axis = self.axis()
        stride = max(1, round((axis.last - axis.first) / max(columns - 1, 1)))
        self.go_to((axis.last if self.step is None else self.step) + direction * stride)

    def move_among_deep_steps(self, direction: int) -> None:
        course = self.opened.course
        if course.deep_steps:
            index = course.deep_step_index(self.step)
            shown = course.deep_steps[index].step
            is_between = self.step is not None and (shown - self.step) * direction > 0
            self.step = course.deep_steps[
                max(0, min(index + direction * (not is_between), len(course.deep_steps) - 1))
            ].step

    def zoom(self, factor: float) -> None:
        first, last = self.all_steps()
        wanted = max(FEWEST_STEPS_IN_SIGHT, round((self.steps_in_sight or last - first) * factor))
        self.steps_in_sight = wanted if wanted < last - first else None
