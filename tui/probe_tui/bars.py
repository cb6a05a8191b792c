"""The lines around the views: the run's status, the tabs, the keys, and the help that lists them all."""

import os
from collections.abc import Iterable, Sequence

from textual.binding import Binding

from probe_lsp.analysis.text import tally
from probe_lsp.trace.records import Finding
from probe_tui.follower import Follower
from probe_tui.lines import ACCENT, BAD, FAINT, SIGNS, STATES, Line, fit, heading, joined, spread, width_of

# A key, what it does, and the action for a click.
Hint = tuple[str, str, str]
HELP_COLUMN = 38


def tally_line(findings: list[Finding]) -> Line:
    if not findings:
        return [("no findings", "green")]
    sign, style = SIGNS[findings[0].severity]
    return [(f"{sign} {tally(findings)}", style)]


def status(follower: Follower, width: int) -> Line:
    name: Line = [(" probe ", f"bold reverse {ACCENT}"), (" ", "")]
    if follower.focus is None:
        return [*name, ("unreadable" if follower.problem else "waiting for a run", "")]
    opened, step = follower.focus.opened, follower.focus.step
    if opened.state == "reading":
        return [*name, (opened.run.path.name, "bold")]
    header, last = opened.run.header, opened.run.last_step
    parts: list[Line] = [
        [(os.path.basename(header.program)[:32] if header else opened.run.path.name, "bold")],
        [(opened.state, STATES.get(opened.state, ""))],
        [(f"step {last.number:,}" if step is None else f"step {step:,} of {last.number:,}", "")] if last else [],
        [(f"rank {opened.rank_of(opened.course.process)}", "")] * (len(opened.processes) > 1),
        tally_line(opened.report.findings) * bool(opened.processes),
        [("damaged", BAD)] * bool(opened.course.damage),
        [(follower.problem, BAD)] if follower.problem else [],
    ]
    aside = f"reading… {opened.share_read():.0%} " if follower.is_reading else f"{opened.run.path.name} "
    return spread([*name, *joined(parts)], [(aside, FAINT)], width)


def tabs(titles: Sequence[str], shown: int, width: int) -> list[tuple[Line, str]]:
    is_narrow = sum(len(title) + 4 for title in titles) > width
    return [
        (
            [(f" {index + 1} {title} ", "bold reverse")]
            if index == shown
            else [(f" {index + 1} ", f"bold {ACCENT}"), ("" if is_narrow else f"{title} ", "")],
            f"show({index})",
        )
        for index, title in enumerate(titles)
    ]


def key_hints(hints: Sequence[Hint], width: int) -> list[tuple[Line, str]]:
    """The last two stay if not all fit."""
    choices = [([(f" {key}", f"bold {ACCENT}"), (f" {label} ", "")], action) for key, label, action in hints]
    while len(choices) > 2 and sum(width_of(line) for line, _ in choices) > width:
        del choices[-3]
    return choices


def key_of(binding: Binding) -> str:
    return binding.key_display or binding.key.partition(",")[0]


def help_lines(sections: Iterable[tuple[str, list[Binding]]], width: int) -> list[Line]:
    lines: list[Line] = []
    count = max(width // HELP_COLUMN, 1)
    for title, bindings in sections:
        entries: list[Line] = [[(f"{key_of(each):>8}  ", f"bold {ACCENT}"), (each.tooltip, "")] for each in bindings]
        rows = -(-len(entries) // count)
        lines.append(heading([(title, "bold")], width))
        lines += [[span for each in entries[row::rows] for span in fit(each, width // count)] for row in range(rows)]
    signs = [[sign, (f" {name.replace('info', 'note')}", "")] for name, sign in SIGNS.items()]
    legend = joined([*signs, [("!", BAD), (" NaN or Inf", "")], [("▸", ""), (" folded", "")]], ("   ", ""))
    return [*lines, heading([("Signs", "bold")], width), [("  ", ""), *legend]]
