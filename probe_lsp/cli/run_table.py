"""The live table of `probe watch`."""

import os

from rich.table import Table
from rich.text import Text

from probe_lsp.analysis.digest import sparkline
from probe_lsp.analysis.phrases import number, plural
from probe_lsp.analysis.run import FINISHED
from probe_lsp.analysis.text import printable
from probe_lsp.daemon.following import Followed
from probe_lsp.trace.records import SEVERITIES

MOST_RUNS = 12
SPARKLINE_WIDTH = 16
_STYLES = {"live": "green", "paused": "yellow", "died": "red", "unreadable": "red", "error": "bold red"}
_STYLES |= {"warning": "yellow", "info": "cyan"}


def run_table(runs: list[Followed], width: int, height: int) -> Table:
    """Runs that are going come before those that have finished, if not all fit."""
    shown = sorted(runs, key=lambda each: each.state not in FINISHED)[-max(1, min(MOST_RUNS, height - 3)) :]
    hidden = len(runs) - len(shown)
    caption = f"and {plural(hidden, 'older run')}" if hidden else None
    is_wide = width >= 120
    table = Table(box=None, pad_edge=False, caption=caption, caption_justify="left", collapse_padding=width < 96)
    for name in ("run", *["program"] * is_wide, "state", "step", "steps/s", "loss", "", "findings"):
        table.add_column(name, justify="right" if name in ("step", "steps/s", "loss") else "left", no_wrap=True)
    for each in sorted(shown, key=lambda each: each.path):
        header, last = (each.run.header, each.run.last_step) if each.run else (None, None)
        rate = each.rate() if each.state == "live" else None
        losses = [step.loss for step in each.steps if step.loss is not None]
        table.add_row(
            Text(printable(each.path.name if is_wide else each.path.name[:15])),
            *[Text(printable(os.path.basename(header.program))[:24] if header else "")] * is_wide,
            Text(each.state, _STYLES.get(each.state, "dim")),
            Text(f"{last.number:,}" if last else ""),
            Text(number(rate) if rate else ""),
            Text(number(losses[-1]) if losses else ""),
            Text(sparkline(losses, SPARKLINE_WIDTH), "blue"),
            _findings(each),
        )
    return table


def _findings(each: Followed) -> Text:
    severities = [finding.severity for finding in each.report.findings] if each.report else []
    counts = ((severities.count(name), name) for name in SEVERITIES)
    parts = [Text(plural(count, name.replace("info", "note")), _STYLES[name]) for count, name in counts if count]
    return Text(", ").join(parts) if parts else Text("none" if each.report else "", "dim")
