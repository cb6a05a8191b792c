"""What perturbation showed: the calls that lose the most bits, mode by mode."""

import math
from functools import partial
from typing import ClassVar

from msgspec.structs import replace
from textual.binding import BindingType
from textual.widget import Widget

from probe_lsp.analysis import perturbed
from probe_lsp.analysis.browsing.ranking import RankedCall
from probe_lsp.analysis.phrases import number, plural
from probe_lsp.trace.records import Finding, Location
from probe_tui.focus import Focus
from probe_tui.lines import FAINT, Line, heading, joined, place_of, sign_of, where
from probe_tui.prose import excerpt, wrapped
from probe_tui.views.view import View, key
from probe_tui.widgets import Canvas, Column, Table

_SHORT = {
    "add_noise": "noise",
    "bit_noise": "bit",
    "change_value": "value",
    "improve_precision": "improve",
    "no_change": "same",
    "to_cpu": "cpu",
}


class Precision(View):
    LABEL = "Precision"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("s", "sort", "rank by the next mode", "rank by"),
        key("space", "turn", "scroll the details"),
        key("e", "app.edit", hint="edit"),
        key("p", "app.ask('perturb')", hint="perturb a step"),
    ]

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        self._table: Table[RankedCall] = Table()
        self._detail = Canvas(self._draw, "modes")
        self._mode = ""

    def parts(self) -> list[Widget]:
        return [self._table, self._detail]

    def place(self) -> Location | None:
        return self._place_of(self._table.current) if self._table.current else None

    def finding(self) -> Finding | None:
        return self._finding_of(self._table.current) if self._table.current else None

    def fill(self) -> list[str] | None:
        ranking = self.opened.ranking
        if not ranking.modes:
            return self.lacking(
                "No step was perturbed",
                "A perturbed step runs again on the side, to show which calls lose precision. "
                "Press p to ask a live run for one, or start with:",
                "probe run --perturb train.py",
            )
        self._mode = self._mode if self._mode in ranking.modes else ranking.modes[0]
        rows, is_wide = ranking.ranked(self._mode), self.app.size.width >= 170
        columns: list[Column[RankedCall]] = [
            Column("", 1, lambda each: [sign_of(self._finding_of(each))]),
            Column("call", 12, self._label, grow=3),
            Column("line", 12, lambda each: where(self._place_of(each)), grow=2, important=8),
        ]
        for mode in ranking.modes:
            title = mode if is_wide else _SHORT.get(mode, mode)
            columns.append(
                Column(
                    title, max(len(title), 4), partial(self._bits, mode), True, important=7 + 2 * (mode == self._mode)
                )
            )
        if any(each.layouts for each in rows):
            columns.append(Column(" fastest layout", 22, self._fastest, important=0))
        records = [each for each in ranking.records if each.mode == self._mode]
        skipped = sum(each.skipped for each in records)
        note = f" under {self._mode}, in step {records[0].step:,}" + f"; {plural(skipped, 'call')} left out" * bool(
            skipped
        )
        self._table.show([("Bits lost", "bold"), (note, FAINT)], columns, rows)
        return None

    def on_table_moved(self) -> None:
        self._detail.redraw(from_top=True)

    def on_table_header_clicked(self, event: Table.HeaderClicked) -> None:
        self._rank_by(
            next((mode for mode in self.opened.ranking.modes if event.title in (mode, _SHORT.get(mode))), self._mode)
        )

    def action_sort(self) -> None:
        if self._mode in (modes := self.opened.ranking.modes):
            self._rank_by(modes[(modes.index(self._mode) + 1) % len(modes)])

    def action_turn(self) -> None:
        self._detail.turn_page()

    def _rank_by(self, mode: str) -> None:
        self._mode = mode
        self.update()
        self._table.move_to(0)

    def _place_of(self, ranked: RankedCall) -> Location | None:
        return place_of(self.opened.course.sites.get(ranked.call.site))

    def _finding_of(self, ranked: RankedCall) -> Finding | None:
        place, findings = self._place_of(ranked), self.opened.report.findings
        there = (each for each in findings if place and place == (each.library or each.location))
        return next((each for each in there if each.module in (None, ranked.call.module)), None)

    def _label(self, ranked: RankedCall) -> Line:
        call = ranked.call
        return [
            (call.op + " backward" * (call.phase == "backward"), ""),
            (f" in {call.module}" * bool(call.module), FAINT),
        ]

    def _bits(self, mode: str, ranked: RankedCall) -> Line:
        bits = ranked.bits_lost(mode)
        return (
            [] if math.isnan(bits) else [(f"{bits:.1f}", FAINT if not bits else "bold" if mode == self._mode else "")]
        )

    def _fastest(self, ranked: RankedCall) -> Line:
        timings = ranked.timings()
        name = min(timings, key=timings.__getitem__, default=None)
        return [(f" {timings[name]:.2f}\N{MULTIPLICATION SIGN} ", ""), (name, FAINT)] if name else []

    def _draw(self, width: int, height: int) -> list[Line]:
        ranked, place = self._table.current, self.place()
        if ranked is None:
            return []
        lines = [heading([(text, style or "bold") for text, style in self._label(ranked)], width, where(place))]
        lines += excerpt(self.opened.run, place, width)[:2] if place else []
        times = [(name, call.seconds) for name, call in ranked.layouts.items()]
        times = [("as it was", call.own_seconds) for call in ranked.layouts.values()][:1] + times
        if times:
            parts = ([(f"{name} ", FAINT), (f"{number(1e6 * seconds)} µs", "")] for name, seconds in times)
            lines += wrapped(joined(parts), width, [(" time: ", "bold")])
        own = {id(call) for call in (*ranked.worst.values(), *ranked.layouts.values())}
        records = [replace(each, calls=[c for c in each.calls if id(c) in own]) for each in self.opened.ranking.records]
        records.sort(key=lambda each: each.mode != self._mode)
        for text in perturbed.at_sites(records, [ranked.call.site]):
            mode, _, rest = text.partition(",")
            lines += wrapped([(mode, "bold"), ("," + rest, "")], width)
        return lines
