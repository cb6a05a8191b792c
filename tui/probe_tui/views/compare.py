"""Two runs side by side, call by call, with the error along the depth."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from textual import events
from textual.binding import BindingType
from textual.widget import Widget

from probe_lsp.analysis.browsing.series import Points
from probe_lsp.analysis.comparing.runs import (
    AlignedStep,
    Call,
    Comparison,
    Pair,
    aligned_step,
    aligned_steps,
    compare_runs,
)
from probe_lsp.analysis.deep_flow import PARAMETER
from probe_lsp.analysis.history import op_name
from probe_lsp.analysis.run import Run
from probe_lsp.errors import ProbeError
from probe_lsp.trace.records import Finding, Location
from probe_tui.background import in_background
from probe_tui.focus import Focus
from probe_tui.lines import (
    BAD,
    FAINT,
    SIGNS,
    Line,
    extent,
    figure,
    joined,
    place_of,
    progress,
    shape_of,
    short_dtype,
    where,
)
from probe_tui.plot import MARGIN, Axis, plot
from probe_tui.prose import wrapped
from probe_tui.views.view import View, key
from probe_tui.widgets import Canvas, Column, Table

SECONDS_BETWEEN_REDRAWS = 0.4


class _Question(NamedTuple):
    reference: Path
    step: int | None
    rank: int | None


class _Answer(NamedTuple):
    comparison: Comparison
    findings: list[Finding]
    step: AlignedStep | None
    errors: Points


class Compare(View):
    LABEL = "Compare"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("a", "divergence", "go to the first divergence", "first divergence"),
        key("l", "scale", "linear or log scale", "log"),
        key("right_square_bracket", "app.deep_step(1)", hint="step", shown_as="[ ]"),
        key("c", "app.pick(True)", hint="other run"),
        key("e", "app.edit", hint="edit"),
    ]

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        self._verdict = Canvas(self._draw_verdict, "verdict")
        self._depth = Canvas(self._draw_depth, "depth")
        self._table: Table[Pair] = Table()
        self._asked: _Question | None = None
        self._answer: _Answer | None = None
        self._problem: str | None = None
        self._is_working = False
        self._is_log = True
        self._compared_up_to = 0
        self._share_compared = 0.0

    def parts(self) -> list[Widget]:
        return [self._verdict, self._depth, self._table]

    def shown_step(self) -> int | None:
        return self._answer.step.step if self._answer and self._answer.step else None

    def finding(self) -> Finding | None:
        return next(iter(self._answer.findings), None) if self._answer else None

    def place(self) -> Location | None:
        call = _either(self._table.current) if self._table.current else None
        return place_of(call.site) if call else super().place()

    def fill(self) -> list[str] | None:
        reference, opened = self.at.reference, self.opened
        if reference is None:
            return ["No run to compare with", "Press c to choose one, or start with:", "probe view REFERENCE PATH"]
        step = None if self.at.step is None or not opened.course.deep_steps else self.at.moment().deep.step
        question = _Question(
            reference, step, opened.rank_of(opened.course.process) if len(opened.processes) > 1 else None
        )
        # Runs that agree so far may yet part.
        is_open = not (self._answer and self._answer.comparison.has_parted)
        if not self._is_working and (
            question != self._asked or (is_open and self._compared_up_to != opened.report.deep_steps)
        ):
            is_settled = not is_open or self._compared_up_to == opened.report.deep_steps
            self._is_working, self._compared_up_to = True, opened.report.deep_steps
            self.run_worker(self._work(question, is_settled))
        if self._problem:
            return ["The runs cannot be compared", self._problem]
        if not self._answer:
            return ["Comparing the runs…", progress(self._share_compared)]
        self._show(self._answer.step)
        return None

    def on_table_moved(self) -> None:
        self._depth.redraw()

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._depth:
            self._table.move_to(self._axis().place(event.screen_x - MARGIN, self.size.width - MARGIN - 1))

    def action_divergence(self) -> None:
        self.at.step = None
        self._table.move_to(self._first or 0)
        self.changed()

    def action_scale(self) -> None:
        self._is_log = not self._is_log
        self._depth.redraw()

    @property
    def _first(self) -> int | None:
        return self._answer.step.first_divergence if self._answer and self._answer.step else None

    async def _work(self, question: _Question, is_settled: bool) -> None:
        path, is_new = self.opened.run.path, question != self._asked
        known = (
            self._answer.comparison
            if self._answer and self._asked and self._asked.reference == question.reference
            else None
        )
        settled, self._share_compared = known if is_settled else None, 0.0
        redrawing = self.set_interval(SECONDS_BETWEEN_REDRAWS, self.changed)
        try:
            self._answer = await in_background(lambda: _compare(path, question, settled, self._note_progress))
            self._problem = None
        except (ProbeError, OSError) as error:
            self._answer, self._problem = None, str(error)
        redrawing.stop()
        self._asked, self._is_working = question, False
        if self._first is not None and (is_new or not self._table.cursor):
            self._table.cursor = self._first
        self.changed()

    def _note_progress(self, share: float) -> None:
        """In the thread that compares."""
        self._share_compared = share
        time.sleep(self.at.seconds_to_wait())

    def _show(self, step: AlignedStep | None) -> None:
        first = step.pairs[step.first_divergence] if step and step.first_divergence is not None else None

        def sign(pair: Pair) -> Line:
            if pair.reference is None or pair.target is None:
                return [("+" if pair.target else "-", "yellow")]
            return [SIGNS["error"] if pair is first else ("≠" * pair.differs, "yellow")]

        columns: list[Column[Pair]] = [
            Column("", 1, sign),
            Column("call", 18, _name, grow=4),
            Column(
                "line",
                14,
                lambda pair: where(place_of(call.site)) if (call := _either(pair)) else [],
                grow=2,
                important=2,
            ),
            Column("tensor", 20, _kind, grow=1, important=0),
            Column("reference", 16, lambda pair: _range(pair.reference), is_right=True, grow=1),
            Column("this run", 16, lambda pair: _range(pair.target), is_right=True, grow=1),
            Column("error", 8, lambda pair: _error(pair.error, "yellow" if pair.differs else ""), is_right=True),
            Column("of grad", 8, lambda pair: _error(pair.gradient_error), is_right=True, important=1),
        ]
        title = f"Step {step.step:,}" if step else "No such step is deep in both runs"
        note = " · comparing…" if self._is_working else f" against {self._asked.reference.name}" if self._asked else ""
        self._table.show([(title, "bold"), (note, FAINT)], columns, step.pairs if step else [])

    def _axis(self) -> Axis:
        marks = {} if self._first is None else {self._first: SIGNS["error"]}
        return Axis(0, max(len(self._table.rows) - 1, 0), self._table.cursor, marks)

    def _draw_depth(self, width: int, height: int) -> list[Line]:
        title = [("relative error along the depth", "bold")]
        return (
            plot(title, self._answer.errors, self._axis(), width, height, self._is_log, "yellow")
            if self._answer
            else []
        )

    def _draw_verdict(self, width: int, height: int) -> list[Line]:
        if self._answer is None:
            return []
        comparison, finding = self._answer.comparison, self.finding()
        if finding and comparison.has_parted:
            sign, style = SIGNS[finding.severity]
            parts = [
                [(f"The runs part in step {finding.step:,}", style)],
                where(finding.location),
                [(finding.what, "")],
            ]
            return wrapped(joined(parts), width, [(f" {sign} ", style)])[:height]
        verdict = comparison.verdict.capitalize()
        notes = [comparison.extent, *(f"not compared: {gap}" for gap in comparison.report.gaps)]
        parts = [[(verdict, BAD if comparison.has_parted else "bold green")], *([(each, FAINT)] for each in notes)]
        return wrapped(joined(parts), width)[:height]


def _compare(
    path: Path, question: _Question, settled: Comparison | None, on_progress: Callable[[float], None]
) -> _Answer:
    """With runs of its own, since it has a thread of its own."""
    reference, target = Run(question.reference), Run(path)
    comparison = settled or compare_runs(reference, target, on_progress=on_progress)
    if question.step is None and not comparison.has_parted:
        step = next(aligned_steps(reference, target, question.rank), None)
    else:
        step = aligned_step(reference, target, question.step, question.rank)
    step = step and _without_like_parameters(step)
    errors = np.array([pair.error for pair in step.pairs] if step else [], float)
    points = Points.of(np.arange(len(errors), dtype=float), errors[:, None]).known()
    return _Answer(comparison, target.shown(comparison.report).findings, step, points)


def _without_like_parameters(step: AlignedStep) -> AlignedStep:
    """Their errors of 0 would hide the course of the others'."""
    first = None if step.first_divergence is None else step.pairs[step.first_divergence]
    pairs = [
        pair
        for pair in step.pairs
        if pair is first or pair.differs or not (pair.reference and pair.target and pair.target.node.op == PARAMETER)
    ]
    return step._replace(pairs=pairs, first_divergence=next((n for n, pair in enumerate(pairs) if pair is first), None))


def _either(pair: Pair) -> Call | None:
    return pair.target or pair.reference


def _name(pair: Pair) -> Line:
    ops = dict.fromkeys(op_name(call.node.op) for call in (pair.reference, pair.target) if call)
    module = call.node.module if (call := _either(pair)) else ""
    return [(" → ".join(ops), ""), (f" {module}", FAINT)]


def _kind(pair: Pair) -> Line:
    kinds = dict.fromkeys(
        short_dtype(call.node.dtype) + shape_of(call.node) for call in (pair.reference, pair.target) if call
    )
    return [(" → ".join(kinds), "yellow" if len(kinds) > 1 else FAINT)]


def _range(call: Call | None) -> Line:
    return extent(call.value) if call else [("not called", FAINT)]


def _error(error: float, style: str = "") -> Line:
    return [("total", BAD)] if math.isinf(error) else figure(error, style if error else FAINT)
