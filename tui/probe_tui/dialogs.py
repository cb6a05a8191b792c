"""Screens over the views: a question, a page of text, and the run picker."""

import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Label

from probe_lsp.analysis.run import Run
from probe_lsp.analysis.streams import runs_at
from probe_lsp.errors import ProbeError
from probe_tui.bars import key_hints, tally_line
from probe_tui.lines import FAINT, STATES, Line
from probe_tui.widgets import Canvas, Choices, Column, Table

# Of a run that has no index.
SECONDS_FOR_A_ROW = 0.02


class Question(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, label: str, hint: str) -> None:
        super().__init__()
        self._label, self._hint = label, hint

    def compose(self) -> ComposeResult:
        yield Horizontal(Label(self._label, markup=False), Input(placeholder=self._hint, compact=True))

    async def ask(self, app: App[Any], on_answer: Callable[[str | None], Any]) -> None:
        await app.push_screen(self, on_answer)
        self.set_focus(self.query_one(Input))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())


class Page(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,question_mark,enter,x", "dismiss"),
        Binding("up,k", "scroll(-1)"),
        Binding("down,j", "scroll(1)"),
        Binding("pageup", "scroll(-10)"),
        Binding("space,pagedown", "turn"),
    ]

    def __init__(self, draw: Callable[[int], list[Line]]) -> None:
        super().__init__()
        self._text = Canvas(lambda width, _: draw(width))

    def compose(self) -> ComposeResult:
        hints = [("↑↓", "scroll", ""), ("esc", "close", "screen.dismiss")]
        yield Vertical(self._text, Choices(lambda width: key_hints(hints, width), "keys"))

    def action_scroll(self, lines: int) -> None:
        self._text.scroll_by(lines)

    def action_turn(self) -> None:
        self._text.turn_page()


class Picked(NamedTuple):
    path: Path
    is_reference: bool


class RunPicker(ModalScreen[Picked]):
    """A run is read only when its row comes into sight."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss"), Binding("c", "pick(True)")]

    def __init__(self, directory: Path, shown: Path | None, wants_reference: bool) -> None:
        super().__init__()
        self._directory, self._shown, self._wants_reference = directory, shown, wants_reference
        self._table: Table[Path] = Table()

    def compose(self) -> ComposeResult:
        hints = [
            *[("enter", "open", "screen.pick(False)")] * (not self._wants_reference),
            ("enter" if self._wants_reference else "c", "compare with", "screen.pick(True)"),
            ("esc", "close", "screen.dismiss"),
        ]
        yield Vertical(self._table, Choices(lambda width: key_hints(hints, width), "keys"))

    def on_mount(self) -> None:
        runs = runs_at(self._directory)[::-1]
        shown = next(
            (row for row, run in enumerate(runs) if self._shown and run.absolute() == self._shown.absolute()), -1
        )
        cells = cache(_cells)
        columns: list[Column[Path]] = [
            Column("", 1, lambda run: [("*" * (runs.index(run) == shown), "bold")]),
            Column("started", 15, lambda run: cells(run).started),
            Column("program", 14, lambda run: cells(run).program, grow=1),
            Column("state", 10, lambda run: cells(run).state),
            Column("steps", 9, lambda run: cells(run).steps, is_right=True),
            Column(" findings", 18, lambda run: [(" ", ""), *cells(run).findings], grow=1),
            Column("run", 27, lambda run: [(run.name, FAINT)], important=0),
        ]
        title = "The run to compare with" if self._wants_reference else "Runs" if runs else "No runs"
        self._table.show(
            [(title, "bold"), (f" in {self._directory}", FAINT)], columns, runs, shown + self._wants_reference
        )

    def on_table_chosen(self) -> None:
        self.action_pick(self._wants_reference)

    def action_pick(self, is_reference: bool) -> None:
        if run := self._table.current:
            self.dismiss(Picked(run, is_reference))


class _Cells(NamedTuple):
    started: Line
    program: Line
    state: Line
    steps: Line
    findings: Line


def _cells(path: Path) -> _Cells:
    try:
        run = Run(path, SECONDS_FOR_A_ROW)
        report, header = run.report(), run.header
    except (ProbeError, OSError) as error:
        return _Cells([], [(path.name, "")], [("unreadable", STATES["unreadable"])], [], [(str(error), FAINT)])
    is_dated = header and 0 < header.started < 1e11
    return _Cells(
        [(time.strftime("%b %d %H:%M:%S", time.localtime(header.started)), "")] if header and is_dated else [],
        [(os.path.basename(header.program) if header else "", "bold")],
        [("no index" if run.is_reading else run.state, STATES.get(run.state, FAINT))],
        [] if run.is_reading else [(f"{report.steps:,}", "")],
        [] if run.is_reading else tally_line(report.findings),
    )
