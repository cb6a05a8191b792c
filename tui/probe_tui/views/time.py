"""The loss, the gradient norm and any statistic of the chosen module or call, over the steps."""

from typing import ClassVar

from textual import events
from textual.binding import BindingType
from textual.widget import Widget

from probe_lsp.analysis.browsing.measures import Statistic
from probe_tui.focus import Focus
from probe_tui.lines import FAINT, Line
from probe_tui.plot import MARGIN, axis_labels, plot, suits_log
from probe_tui.views.view import View, key, name_of
from probe_tui.widgets import Canvas

ZOOM = 4


class OverSteps(View):
    """A view in which the steps run from left to right."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("right", "move(1)", "move through the steps", "step", "←→"),
        key("left", "move(-1)"),
        key("plus,equals_sign", f"zoom({1 / ZOOM})", "zoom in (-: out)", "zoom", "+"),
        key("minus", f"zoom({ZOOM})"),
        key("l", "scale", "linear or log scale", "log"),
    ]

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        # None leaves it to the values.
        self.is_log: bool | None = None
        self.statistic = Statistic.PEAK

    @property
    def margin(self) -> int:
        return MARGIN

    @property
    def columns(self) -> int:
        return max(self.app.size.width - self.margin - 1, 1)

    def on_click(self, event: events.Click) -> None:
        if event.screen_x >= self.margin:
            self.at.go_to(self.at.axis().place(event.screen_x - self.margin, self.columns))
            self.changed()

    def action_move(self, direction: int) -> None:
        self.at.move(direction, self.columns)
        self.changed()

    def action_zoom(self, factor: float) -> None:
        self.at.zoom(factor)
        self.changed()

    def action_scale(self) -> None:
        self.is_log = not (suits_log(self.opened.course.loss.points.high) if self.is_log is None else self.is_log)
        self.changed()

    def action_statistic(self, direction: int) -> None:
        statistics = list(Statistic)
        self.statistic = statistics[(statistics.index(self.statistic) + direction) % len(statistics)]
        self.changed()


STATISTIC_KEYS = [key("s", "statistic(1)", "next statistic (S: back)", "statistic"), key("S", "statistic(-1)")]


class Time(OverSteps):
    LABEL = "Time"
    BINDINGS: ClassVar[list[BindingType]] = [*STATISTIC_KEYS]

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        self._canvas = Canvas(self._draw)

    def parts(self) -> list[Widget]:
        return [self._canvas]

    def fill(self) -> list[str] | None:
        course = self.opened.course
        return None if course.last_step or course.deep_steps else self.lacking("This run has no steps")

    def _draw(self, width: int, height: int) -> list[Line]:
        course, axis, moment = self.opened.course, self.at.axis(), self.at.moment()
        item, statistic = self.at.selection(moment), self.statistic
        chosen: Line = [(statistic.value, "bold"), (" of ", FAINT), (name_of(item, moment), "bold")]
        plots = [
            ([("loss", "bold")], course.loss.points.known(), "blue"),
            ([("gradient norm", "bold")], course.gradient_norm.points.known(), "magenta"),
            (chosen, course.over_steps(statistic, item, moment), "cyan"),
        ]
        # Inference has no loss and no gradients.
        plots[:2] = [each for each in plots[:2] if len(each[1].steps)]
        lines: list[Line] = []
        for number, (title, points, colour) in enumerate(plots):
            lines += plot(
                title, points, axis, width, (height - 1 - len(lines)) // (len(plots) - number), self.is_log, colour
            )
        return [*lines, axis_labels("step", axis, width)]
