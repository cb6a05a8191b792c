"""The run at a glance."""

import time

from textual.widget import Widget

from probe_lsp.analysis.phrases import number, plural
from probe_lsp.analysis.text import Printer
from probe_tui.focus import Focus
from probe_tui.lines import BAD, FAINT, Line, joined, sign_of, what_of, where
from probe_tui.plot import axis_labels, plot
from probe_tui.prose import wrapped
from probe_tui.views.time import OverSteps
from probe_tui.widgets import Canvas

MOST_FINDINGS = 3
MOST_GAPS = 3
LOWEST_PLOT = 5


class Overview(OverSteps):
    LABEL = "Overview"

    def __init__(self, focus: Focus) -> None:
        super().__init__(focus)
        self._canvas = Canvas(self._draw)

    def parts(self) -> list[Widget]:
        return [self._canvas]

    def fill(self) -> list[str] | None:
        if self.opened.processes:
            return None
        return self.lacking("This run has no steps", "No process ran a training step or a module's inference.")

    def _draw(self, width: int, height: int) -> list[Line]:
        lines = [line for label, text in self._facts() for line in wrapped(text, width, [(f"{label:>9}  ", FAINT)])]
        lines += self._findings()
        course, axis = self.opened.course, self.at.axis()
        plots = [("loss", course.loss, "blue"), ("gradient norm", course.gradient_norm, "magenta")]
        plots = [each for each in plots if len(each[1].points.known().steps)]
        room = height - len(lines) - 1
        plots = plots[: max(room, 0) // LOWEST_PLOT]
        for title, series, colour in plots:
            lines += plot(
                [(title, "bold")], series.points.known(), axis, width, room // len(plots), self.is_log, colour
            )
        return [*lines, axis_labels("step", axis, width)] if plots else lines

    def _facts(self) -> list[tuple[str, Line]]:
        opened, header = self.opened, self.opened.run.header
        report, last = opened.report, opened.run.last_step
        facts: list[tuple[str, Line]] = []
        if header:
            is_dated = 0 < header.started < 1e11
            started = time.strftime("%b %d %H:%M:%S", time.localtime(header.started)) if is_dated else ""
            seconds = last.time - header.started if last and is_dated else 0
            versions = [f"{name} {version}" for name, version in header.versions.items()]
            when = [started, _duration(seconds) if 0 < seconds < 1e10 else "", f"on {header.host}" * bool(header.host)]
            facts += [("program", [(header.program, "bold")]), ("started", _listed([*when, *versions]))]
        totals, *_ = Printer("", colour=False, show_ranks=False).totals(report).split("\n")
        facts.append(("result", [(totals.partition("; the run")[0], "" if report.findings else "green")]))
        if opened.state == "died":
            facts.append(("died", [("its process ended without closing the trace, as after a kill", BAD)]))
        damage = dict.fromkeys([*opened.course.damage, *opened.run.gaps_of("damaged")])
        gaps = [gap for gap in report.gaps if gap not in damage]
        for label, texts, style in (("damaged", list(damage), BAD), ("unwatched", gaps, "yellow")):
            more = [f"and {plural(len(texts) - MOST_GAPS, 'other')}"] * (len(texts) > MOST_GAPS)
            facts += [(label, [(text, style)]) for text in texts[:MOST_GAPS] + more]
        return facts + [("settings", [(opened.settings_error or "", "yellow")])] * bool(opened.settings_error)

    def _findings(self) -> list[Line]:
        return [
            [
                (" " * 8, ""),
                sign_of(each),
                ("  ", ""),
                *joined([where(each.location), [(what_of(each), "")]], ("  ", "")),
            ]
            for each in self.opened.report.findings[:MOST_FINDINGS]
        ]


def _listed(texts: list[str]) -> Line:
    return joined([(text, "")] for text in texts if text)


def _duration(seconds: float) -> str:
    size, unit = next(
        (each for each in ((86400, "days"), (3600, "h"), (60, "min")) if seconds >= 2 * each[0]), (1, "s")
    )
    return f"ran {number(seconds / size)} {unit}"
