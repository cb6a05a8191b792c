"""One statistic for every layer and step."""

from typing import ClassVar

import numpy as np
from textual.binding import BindingType
from textual.widget import Widget

from probe_lsp.analysis.browsing.branches import Branch
from probe_lsp.analysis.browsing.measures import Statistic
from probe_lsp.analysis.browsing.moment import Item
from probe_lsp.analysis.phrases import number
from probe_tui.focus import Focus
from probe_tui.lines import FAINT, Line, Span, figure, fit, spread, width_of
from probe_tui.plot import NOT_FINITE, runs, suits_log
from probe_tui.themes import HEAT, HEAT_WITHOUT_COLOUR
from probe_tui.views.time import STATISTIC_KEYS, OverSteps
from probe_tui.views.tree import Tree
from probe_tui.views.view import key, name_of
from probe_tui.widgets import Canvas, Column, Table

# In percent. One exploded step would otherwise leave all the others in one colour.
OUTLIERS = 2
LOG_FROM_RATIO = 10
VALUE_WIDTH = 8
ROWS_OUT_OF_SIGHT = 8
_UNKNOWN, _BAD = len(HEAT), len(HEAT) + 1


class HeatMap(OverSteps):
    LABEL = "Heat map"
    BINDINGS: ClassVar[list[BindingType]] = [*STATISTIC_KEYS, key("enter,space", "fold", "fold or unfold", "unfold")]

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        self._table: Table[Item] = Table()
        self._legend = Canvas(self._draw_legend, "legend")
        self._tree = Tree("none")
        last = self.opened.run.last_step
        if last and last.gradient_norms:
            self.statistic = Statistic.GRADIENT_NORM

    @property
    def margin(self) -> int:
        return max(22, min(self.app.size.width // 4, 40)) + VALUE_WIDTH + 3

    def parts(self) -> list[Widget]:
        return [self._table, self._legend]

    def fill(self) -> list[str] | None:
        moment, statistic = self.at.moment(), self.statistic
        self._moment, self._axis = moment, self.at.axis()
        points = self.opened.course.series[statistic].points
        if not len(points.steps):
            return self.lacking(f"This run has no record of the {statistic.value}", "s shows the next statistic.")
        rows = self._tree.outline(moment, self.app.size.height + ROWS_OUT_OF_SIGHT).rows or [moment.branches.outside]
        self._grid = points.grid(self._axis.first, self._axis.last, self.columns, statistic.is_worst_when_low)
        self._find_scale([each.index for each in rows if isinstance(each, Branch) and each.index < self._grid.shape[1]])
        now = points.before(self._axis.last if self.at.step is None else self.at.step)
        self._values = now.worst(statistic.is_worst_when_low).ravel()
        anomalies = self.opened.anomalies(moment)
        columns: list[Column[Item]] = [
            Column("  module", self.margin - VALUE_WIDTH - 3, lambda item: self._tree.label(item, moment, anomalies)),
            Column(f"at {now.steps[0]:.0f}" if len(now.steps) else "", VALUE_WIDTH, self._value, is_right=True),
            Column(self._axis.labels(self.columns), self.columns, self._cells),
        ]
        title = [(statistic.value, "bold"), (" by module and step", FAINT)]
        self._table.show(title, columns, rows, self._tree.row_of(moment.owner(self.at.selection(moment)), moment))
        return None

    def on_table_moved(self) -> None:
        self.at.item = self._table.current
        self._legend.redraw()

    def on_table_chosen(self, event: Table.Chosen) -> None:
        # A click on the map itself chooses a step.
        if event.x < self.margin:
            self.action_fold()

    def action_fold(self) -> None:
        self._tree.toggle(self._table.current)
        self.at.item = self._table.current
        self.update()

    def action_scale(self) -> None:
        self.is_log = not self._is_log_now if self._table.rows else None
        self.changed()

    def _find_scale(self, shown: list[int]) -> None:
        values = self._grid[:, shown]
        values = values[np.isfinite(values)]
        self._is_log_now = bool((values > 0).any()) and (
            suits_log(values, LOG_FROM_RATIO) if self.is_log is None else self.is_log
        )
        values = values[values > 0] if self._is_log_now else values
        ends = np.percentile(values, [OUTLIERS, 100 - OUTLIERS], method="nearest") if len(values) else (0, 0)
        self._low, self._high = map(float, ends)

    def _shades(self) -> list[Span]:
        shades = [(each, "") for each in HEAT_WITHOUT_COLOUR] if self.app.no_color else [("█", each) for each in HEAT]
        return [*shades, (" ", ""), NOT_FINITE if self.app.no_color else ("!", "bold #ffffff on #c9202b")]

    def _value(self, item: Item) -> Line:
        return figure(self._values[item.index]) if isinstance(item, Branch) and item.index < len(self._values) else []

    def _cells(self, item: Item) -> Line:
        if not isinstance(item, Branch) or item.index >= self._grid.shape[1]:
            return []
        values, shades = self._grid[:, item.index], self._shades()
        clipped = np.clip(np.append(values, [self._low, self._high]), self._low, self._high)
        *scaled, low, high = np.log(clipped) if self._is_log_now else clipped / 2
        levels = np.minimum((np.array(scaled) - low) / ((high - low) or 1) * len(HEAT), len(HEAT) - 1)
        levels = np.where(np.isinf(values), _BAD, np.nan_to_num(levels, nan=_UNKNOWN))
        return runs([shades[level] for level in levels.astype(int).tolist()])

    def _draw_legend(self, width: int, height: int) -> list[Line]:
        item, shades = self._table.current, self._shades()
        if item is None:
            return []
        scale = [(f"{number(self._low)} ", ""), *((text * 2, style) for text, style in shades[:_UNKNOWN])]
        scale += [
            (f" {number(self._high)}", ""),
            (" (log)" * self._is_log_now + "  ", FAINT),
            shades[_BAD],
            (" NaN/Inf ", ""),
        ]
        name = fit([(f" {name_of(item, self._moment)}", "bold")], max(width - width_of(scale) - 1, 0))
        return [[(" " * self.margin, ""), *self._axis.line(self.columns)], spread(name, scale, width)]
