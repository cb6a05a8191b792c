"""Each finding, with its source, its explanation and its way to the loss."""

from typing import ClassVar

from textual.binding import BindingType
from textual.widget import Widget

from probe_lsp.analysis.phrases import plural
from probe_lsp.trace.records import Finding
from probe_tui.focus import Focus
from probe_tui.lines import FAINT, Line, heading, sign_of, what_of, where
from probe_tui.prose import finding_lines
from probe_tui.views.modules import Modules
from probe_tui.views.view import View, key
from probe_tui.widgets import Canvas, Column, Table

MOST_ROWS = 6


class Findings(View):
    LABEL = "Findings"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "reveal", "show its call in the tree", "in the tree"),
        key("e", "app.edit", hint="edit"),
        key("w", "app.write_repro", hint="repro"),
        key("x", "app.explain", hint="explain"),
        key("space", "turn", "scroll the explanation"),
    ]

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        self._table: Table[Finding] = Table()
        self._detail = Canvas(self._draw)

    def parts(self) -> list[Widget]:
        return [self._table, self._detail]

    def finding(self) -> Finding | None:
        return self._table.current

    def fill(self) -> list[str] | None:
        report, current = self.opened.report, self._table.current
        findings = report.findings
        columns: list[Column[Finding]] = [
            Column("", 1, lambda each: [sign_of(each)]),
            Column(
                "rule", max((len(each.rule[:26]) for each in findings), default=0) + 1, lambda each: [(each.rule, "")]
            ),
            Column("where", 16, lambda each: where(each.location or each.library), grow=1),
            Column("step", 7, lambda each: [(f"{each.step:,}", "")], is_right=True),
            Column(" what", 20, lambda each: [(f" {what_of(each)}", FAINT)], grow=6, important=0),
        ]
        cursor = next((row for row, each in enumerate(findings) if current and each.id == current.id), 0)
        title = [
            (plural(len(findings), "finding"), "bold"),
            (f", {report.ignored:,} ignored" * bool(report.ignored), FAINT),
        ]
        self._table.show(title, columns, findings, cursor)
        self._table.styles.height = min(len(findings), MOST_ROWS) + 2
        if findings:
            return None
        ignored = f", apart from {report.ignored:,} that the project ignores" * bool(report.ignored)
        notice = ["No findings", f"Nothing was wrong in {plural(report.steps, 'step')}{ignored}."]
        return notice if self.opened.processes else self.lacking("No findings", "This run has no steps.")

    def on_table_moved(self) -> None:
        self._detail.redraw(from_top=True)

    def on_table_chosen(self) -> None:
        self.action_reveal()

    def action_turn(self) -> None:
        self._detail.turn_page()

    def action_reveal(self) -> None:
        if finding := self.finding():
            self.opened.show_process(self.opened.process_of(finding) or self.opened.course.process)
            self.at.step, self.at.sought = finding.step, finding
            self.changed(Modules)

    def _draw(self, width: int, height: int) -> list[Line]:
        finding = self.finding()
        if finding is None:
            return []
        around, has_ranks = 1 if height < 24 else 3, self.opened.report.processes > 1
        rule = heading([(finding.id, FAINT)], width)
        return [rule, *finding_lines(self.opened.run, finding, width, around, has_ranks)]
