"""The tree of modules, down to single calls, in one deep step."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from textual.binding import BindingType
from textual.widget import Widget

from probe_lsp.analysis import perturbed
from probe_lsp.analysis.browsing.branches import Branch
from probe_lsp.analysis.browsing.measures import Statistic
from probe_lsp.analysis.browsing.moment import Item
from probe_lsp.analysis.browsing.outline import Keys, matches, next_among
from probe_lsp.analysis.history import Result
from probe_lsp.analysis.phrases import describe, plural
from probe_lsp.trace.records import Finding, Location, Operand
from probe_tui.dialogs import Question
from probe_tui.focus import Focus
from probe_tui.lines import (
    FAINT,
    SIGNS,
    Line,
    extent,
    figure,
    heading,
    joined,
    place_of,
    shape_of,
    short_dtype,
    what_of,
    where,
)
from probe_tui.prose import excerpt
from probe_tui.views.tree import Tree
from probe_tui.views.view import View, asking, key, name_of
from probe_tui.widgets import Canvas, Column, Table

ROWS_AT_FIRST = 32
WIDE = 110
_SORTS = {
    "range": Statistic.PEAK,
    "grad": Statistic.GRADIENT_NORM,
    "update": Statistic.UPDATE_RATIO,
    "room": Statistic.HEADROOM,
}
_LOST = "lost"


class Modules(View):
    LABEL = "Modules"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right,l", "unfold", "unfold", "fold", "←→"),
        key("left,h", "fold", "fold, or go to the parent", shown_as="←"),
        key("space", "flip"),
        key("m", "calls", "calls between modules too", "more"),
        key("a", "anomaly(1)", "next anomaly (A: back)", "anomaly"),
        key("A", "anomaly(-1)"),
        asking(key("slash", "search", "search", "search", "/")),
        key("n", "match(1)", "next match (N: back)"),
        key("N", "match(-1)"),
        key("s", "sort", "sort by the next column", "sort"),
        key("right_square_bracket", "app.deep_step(1)", hint="step", shown_as="[ ]"),
        key("e", "app.edit", hint="edit"),
    ]

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        self._table: Table[Item] = Table()
        self._detail = Canvas(self._draw, "detail")
        self._tree = Tree("of leaves")
        self._sort: str | None = None
        self._search = ""

    def parts(self) -> list[Widget]:
        return [self._table, self._detail]

    def finding(self) -> Finding | None:
        item = self._table.current
        return None if item is None else self._anomalies.worst.get(item)

    def place(self) -> Location | None:
        item = self._table.current
        if isinstance(item, Branch):
            module = item.module or (item.children[0].module if item.children else None)
            return (module.built_at or module.defined_at) if module else None
        return None if item is None else place_of(self.opened.course.sites.get(self._moment.placement.nodes[item].site))

    def fill(self) -> list[str] | None:
        moment = self._moment = self.at.moment()
        self._anomalies, ranking = self.opened.anomalies(moment), self.opened.ranking
        self._mode = next(iter(ranking.modes), "")
        self._lost = ranking.of_branches(self._mode, moment.branches) if self._mode else np.empty(0)
        if self.at.sought and (item := self._anomalies.blamed.get(self.at.sought.id)) is not None:
            self._tree.outline(moment, ROWS_AT_FIRST)
            self._tree.reveal(item, moment)
            self.at.item = item
        if not self.is_reading:
            self.at.sought = None
        rows = self._tree.outline(moment, ROWS_AT_FIRST, self._keys()).rows
        self._table.show(self._title(), self._columns(), rows, self._tree.row_of(self.at.selection(moment), moment))
        if rows:
            return None
        return self.lacking("No modules", "This process has run no module with parameters, and has had no deep step.")

    def on_table_moved(self) -> None:
        self.at.item, self.at.sought = self._table.current, None
        self._detail.redraw()

    def on_table_chosen(self) -> None:
        self.action_flip()

    def on_table_header_clicked(self, event: Table.HeaderClicked) -> None:
        self._sort_by(event.title if event.title in (*_SORTS, _LOST) else None)

    def action_flip(self) -> None:
        self._tree.toggle(self._table.current)
        self._go_to(self._table.current)

    def action_unfold(self) -> None:
        item = self._table.current
        if item is not None and self._tree.is_unfolded(item):
            self._table.action_move(1)
        else:
            self.action_flip()

    def action_fold(self) -> None:
        item = self._table.current
        if item is not None and self._tree.is_unfolded(item):
            self.action_flip()
        elif item is not None:
            self._go_to(item.parent if isinstance(item, Branch) else self._moment.owner(item))

    def action_calls(self) -> None:
        self._tree.calls = "all" if self._tree.calls == "of leaves" else "of leaves"
        self.update()

    def action_sort(self) -> None:
        order = [None, *_SORTS, *[_LOST] * bool(self._mode)]
        self._sort_by(order[(order.index(self._sort) + 1) % len(order)] if self._sort in order else None)

    def action_anomaly(self, direction: int) -> None:
        item = next_among(self._moment, self._anomalies.all(), self._table.current, direction)
        self._go_to(item, "No finding, NaN or Inf in this step")

    async def action_search(self) -> None:
        def search(text: str | None) -> None:
            self._search = text or self._search
            if text is not None:
                self.action_match(1)

        await Question("Search", "a module's path or class, an operator, or file.py:line").ask(self.app, search)

    def action_match(self, direction: int) -> None:
        if self._search:
            found = matches(self._moment, self._search, self.opened.course.sites)
            self._go_to(next_among(self._moment, found, self._table.current, direction), f"No match for {self._search}")

    def _go_to(self, item: Item | None, otherwise: str = "") -> None:
        if item is not None:
            self._tree.reveal(item, self._moment)
            self.at.item, self.at.sought = item, None
            self.update()
        elif otherwise:
            self.notify(otherwise)

    def _sort_by(self, column: str | None) -> None:
        self._sort = column
        self.update()

    def _keys(self) -> Keys | None:
        moment = self._moment
        if statistic := _SORTS.get(self._sort or ""):
            sign = 1 if statistic.is_worst_when_low else -1
            return sign * moment.of_branches(statistic), sign * moment.of_calls(statistic)
        if self._sort and self._mode:
            return -self._lost, -np.array([self._bits_lost(row) for row in range(len(moment.placement.nodes))], float)
        return None

    def _title(self) -> Line:
        moment, deep_steps = self._moment, self.opened.course.deep_steps
        if not deep_steps:
            return [("No deep step", "bold"), (": only gradient norms are known. d asks a live run for one.", FAINT)]
        wanted = self.at.step not in (None, moment.deep.step)
        statistic = _SORTS.get(self._sort or "")
        notes = [
            f", since step {self.at.step:,} was not deep" if wanted else "",
            ", the last sound one" if self.at.step is None and moment.deep.step != deep_steps[-1].step else "",
            f" · {plural(len(moment.placement.nodes), 'tensor')}",
            f" · by {statistic.value if statistic else 'bits lost'}" if self._sort else "",
        ]
        return [(f"Deep step {moment.deep.step:,}", "bold"), ("".join(notes), FAINT)]

    def _columns(self) -> list[Column[Item]]:
        moment, sites, indent = self._moment, self.opened.course.sites, 1 + (self.app.size.width >= WIDE)

        def of_result(cell: Callable[[Result], Line]) -> Callable[[Item], Line]:
            return lambda item: cell(result) if (result := moment.result(item)) else []

        def of_statistic(statistic: Statistic) -> Callable[[Item], Line]:
            return lambda item: figure(moment.value(statistic, item))

        def bits(value: float) -> Line:
            return [(f"{value:.0f}" if value >= 10 else f"{value:.1f}", "")] if math.isfinite(value) else []

        def line_of(item: Item) -> Line:
            return [] if isinstance(item, Branch) else where(place_of(sites.get(moment.placement.nodes[item].site)))

        columns: list[Column[Item]] = [
            Column(
                "  module or call", 21, lambda item: self._tree.label(item, moment, self._anomalies, indent), grow=5
            ),
            Column("line", 20, line_of, grow=1, important=0),
            Column("dtype", 5, of_result(lambda each: [(short_dtype(each.node.dtype), FAINT)]), important=1),
            Column("shape", 11, of_result(lambda each: [(shape_of(each.node), "")]), grow=1, important=2),
            Column("range", 15, of_result(lambda each: extent(each.value)), is_right=True, grow=2),
            Column("grad", 8, of_statistic(Statistic.GRADIENT_NORM), is_right=True),
            Column("update", 8, of_statistic(Statistic.UPDATE_RATIO), is_right=True, important=3),
            Column("room", 4, lambda item: bits(moment.value(Statistic.HEADROOM, item)), is_right=True, important=4),
        ]
        return columns + [Column(_LOST, 4, lambda item: bits(self._bits_lost(item)), is_right=True)] * bool(self._mode)

    def _bits_lost(self, item: Item) -> float:
        if isinstance(item, Branch):
            return float(self._lost[item.index])
        node = self._moment.placement.nodes[item]
        return self.opened.ranking.of_call(self._mode, node.site, node.module, node.op)

    def _draw(self, width: int, height: int) -> list[Line]:
        item, place, finding = self._table.current, self.place(), self.finding()
        if item is None:
            return []
        moment, records = self._moment, self.opened.course.perturbed
        lines = excerpt(self.opened.run, place, width)[:2] if place else []
        if finding:
            sign, style = SIGNS[finding.severity]
            lines.append([(f"{sign:>9} ", style), (f"step {finding.step:,}: ", FAINT), (what_of(finding), style)])
        # Below a finding, the numbers of another step would seem to contradict it.
        when = f" in step {moment.deep.step:,}" * bool(finding and finding.step != moment.deep.step)
        if result := moment.result(item):
            for name, stats in (
                ("output" if isinstance(item, Branch) else "value", result.value),
                ("gradient", result.gradient),
            ):
                if not math.isnan(stats.nan):
                    described = describe(Operand(result.node.dtype, result.node.shape, stats))
                    lines.append([(f"{name:>9} ", FAINT), (described, ""), (when, FAINT)])
        figures = ((each, figure(moment.value(each, item))) for each in _SORTS.values() if each is not Statistic.PEAK)
        lines.append([(" " * 10, ""), *joined([(f"{each.value} ", FAINT), *shown] for each, shown in figures if shown)])
        if isinstance(item, Branch):
            precision = perturbed.in_module(records, item.path)
        else:
            precision = perturbed.at_sites(records, [moment.placement.nodes[item].site])
        lines += [[(f"{'':>9} {text}", FAINT)] for text in precision]
        kind = f" {item.kind}" if isinstance(item, Branch) and item.kind != item.path else ""
        return [heading([(name_of(item, moment), "bold"), (kind, FAINT)], width, where(place)), *lines][:height]
