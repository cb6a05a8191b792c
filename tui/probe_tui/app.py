"""The browser: its frame, the keys that work everywhere, and what they do."""

import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual import events
from textual.app import App, ComposeResult, SuspendNotSupported, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import Screen
lazy from rich.markdown import Markdown

from probe_lsp.analysis.run import Run
from probe_lsp.analysis.text import printable
from probe_lsp.daemon.requests import ask
from probe_lsp.errors import OptionError, ProbeError
from probe_lsp.rules import explanation
from probe_lsp.trace.records import Finding
from probe_tui import bars, themes
from probe_tui.background import in_background
from probe_tui.dialogs import Page, Picked, Question, RunPicker
from probe_tui.editor import editor_command
from probe_tui.focus import Focus
from probe_tui.follower import Follower
from probe_tui.lines import Line
from probe_tui.prose import paragraphs, rendered
from probe_tui.views.compare import Compare
from probe_tui.views.findings import Findings
from probe_tui.views.heat_map import HeatMap
from probe_tui.views.modules import Modules
from probe_tui.views.overview import Overview
from probe_tui.views.precision import Precision
from probe_tui.views.time import Time
from probe_tui.views.view import View, asking, key
from probe_tui.widgets import Canvas, Choices
lazy from probe_lsp.analysis.repro import write_repro

VIEWS: list[type[View]] = [Overview, Findings, Modules, Time, HeatMap, Precision, Compare]


class Browser(App[None]):
    """`place` is a run, or a dump directory whose newest run is followed."""

    TITLE = "probe"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(key(str(index + 1), f"show({index})") for index in range(len(VIEWS))),
        Binding("tab", "turn(1)", key_display="1-7 tab", tooltip="go to a view, or the next", priority=True),
        Binding("shift+tab", "turn(-1)", priority=True),
        key("right_square_bracket", "deep_step(1)", "next deep step ([: back)", shown_as="]"),
        key("left_square_bracket", "deep_step(-1)"),
        asking(key("g", "go_to_step", "go to a step")),
        key("f", "follow", "follow the newest step"),
        key("r", "rank(1)", "next rank (R: back)"),
        key("R", "rank(-1)"),
        key("o", "pick(False)", "open another run", "runs"),
        key("c", "pick(True)", "compare with another run"),
        key("e", "edit", "open the line in $EDITOR"),
        key("w", "write_repro", "write a finding's repro"),
        key("x", "explain", "explain a finding's rule"),
        key("d", "ask('deep')", "ask for a deep step"),
        key("p", "ask('perturb')", "ask for a perturbed step"),
        key("P", "pause", "pause or resume the run"),
        key("t", "switch_theme", "light or dark theme"),
        key("question_mark,f1", "help", "list the keys", "help", "?"),
        key("q,ctrl+c", "quit", "quit", "quit"),
    ]

    def __init__(self, place: Path, reference: Path | None = None) -> None:
        super().__init__()
        self.follower = Follower(place, reference)
        self.view: View | None = None
        self._views: dict[type[View], View] = {}
        self._focus: Focus | None = None
        self._is_view_chosen = False
        self._status = Canvas(lambda width, _: [bars.status(self.follower, width)], "status")
        self._tabs = Choices(self._tab_choices, "tabs")
        self._keys = Choices(self._key_choices, "keys")
        self._no_run = Canvas(self._draw_no_run)
        self._body = Vertical(self._no_run)
        self.ansi_theme_dark, self.ansi_theme_light = themes.DARK_PALETTE, themes.LIGHT_PALETTE
        for theme in (themes.DARK, themes.LIGHT):
            self.register_theme(theme)
        self.theme = (themes.DARK if self.current_theme.dark else themes.LIGHT).name

    def compose(self) -> ComposeResult:
        yield from (self._status, self._tabs, self._body, self._keys)

    async def on_mount(self) -> None:
        await self.update()
        self.call_after_refresh(self.run_worker, partial(self.follower.follow, lambda: self.call_later(self.update)))

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.MouseDown) and self.follower.focus:
            self.follower.focus.make_way()
        await super().on_event(event)

    def on_resize(self) -> None:
        if self.view:
            self.call_after_refresh(self.update)

    async def on_view_changed(self, event: View.Changed) -> None:
        await self.update(event.view)

    async def update(self, wanted: type[View] | None = None) -> None:
        """Until the user chooses a view it is that of the worst finding, or else the overview."""
        focus, shown = self.follower.focus, type(self.view) if self.view else None
        if focus is not self._focus:
            await self._body.remove_children(View)
            self._focus, self._views, self.view = focus, {}, None
        self._no_run.display = focus is None
        self._is_view_chosen |= wanted is not None
        if focus:
            first = Compare if focus.reference else Findings if focus.opened.report.findings else Overview
            await self._show(wanted or (shown if shown and self._is_view_chosen else first), focus)
        for part in (self._status, self._tabs, self._keys, self._no_run):
            part.redraw()

    def notify(self, message: str, **options: Any) -> None:
        options["markup"] = False
        super().notify(printable(message), **options)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for index, view in enumerate(VIEWS):
            yield SystemCommand(f"Show {view.LABEL}", f"key {index + 1}", partial(self.action_show, index))
        owners: list[View | Browser] = [self.view, self] if self.view else [self]
        for owner in owners:
            for binding in _bindings(type(owner)):
                if binding.tooltip:
                    title = binding.tooltip[0].upper() + binding.tooltip[1:].partition(" (")[0]
                    yield SystemCommand(title, f"key {bars.key_of(binding)}", partial(owner.run_action, binding.action))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("turn", "go_to_step") or len(self.screen_stack) == 1

    async def action_show(self, index: int) -> None:
        await self.update(VIEWS[index])

    async def action_turn(self, direction: int) -> None:
        await self.action_show((self._shown_index + direction) % len(VIEWS))

    async def action_deep_step(self, direction: int) -> None:
        if self._focus:
            if self._focus.step is None and isinstance(self.view, Compare):
                self._focus.step = self.view.shown_step()
            self._focus.move_among_deep_steps(direction)
            await self.update()

    async def action_go_to_step(self) -> None:
        async def go(text: str | None) -> None:
            if text and self._focus:
                try:
                    self._focus.go_to(int(text.replace(",", "")))
                except ValueError:
                    self.notify(f"{text!r} is not a step's number", severity="error")
                await self.update()

        if self._focus:
            await Question("Go to step", "{:,} to {:,}".format(*self._focus.all_steps())).ask(self, go)

    async def action_follow(self) -> None:
        if self._focus:
            self._focus.step = None
            await self.update()

    async def action_rank(self, direction: int) -> None:
        processes = self._focus.opened.processes if self._focus else []
        if self._focus and len(processes) > 1:
            shown = self._focus.opened.course.process
            index = processes.index(shown) + direction if shown in processes else 0
            self._focus.opened.show_process(processes[index % len(processes)])
            await self.update()
        else:
            self.notify("This run has no other rank")

    def action_pick(self, wants_reference: bool) -> None:
        shown = self._focus.opened.run.path if self._focus else None

        async def pick(picked: Picked | None) -> None:
            if picked and not picked.is_reference:
                self.follower.open(picked.path)
                self._is_view_chosen = False
                await self.update()
            elif picked and self._focus and shown and picked.path.absolute() != shown.absolute():
                self._focus.reference, self._focus.step = picked.path, None
                await self.update(Compare)
            elif picked:
                self.notify("Open one run, and compare it with another")

        self.push_screen(RunPicker(self.follower.directory, shown, wants_reference), pick)

    def action_edit(self) -> None:
        with self._telling_failures():
            place = self.view.place() if self.view else None
            if self.view is None or place is None:
                raise OptionError("there is no line of source here")
            self.view.opened.project.search_again()
            spot = self.view.opened.project.spot(place)
            if spot is None:
                raise OptionError(f"{place.file} is not on this machine: map its folder in [tool.probe.paths]")
            command = editor_command(Path(spot.text.name), spot.span.start.line + 1, spot.span.start.column + 1)
            # The terminal is taken back only if the block ends without an exception.
            with self.suspend(), self._telling_failures():
                subprocess.run(command, check=False)

    def action_write_repro(self) -> None:
        async def write(path: Path, finding: Finding) -> None:
            with self._telling_failures():
                script = await in_background(lambda: write_repro(Run(path), finding))
                self.notify(f"Wrote {script}, with some of the run's data beside it", timeout=15)

        with self._telling_failures():
            view, finding = self._chosen_finding()
            self.run_worker(write(view.opened.run.path, finding))

    def action_explain(self) -> None:
        with self._telling_failures():
            text = Markdown(explanation(self._chosen_finding()[1].rule), "ansi_light", hyperlinks=False)
            self.push_screen(Page(lambda width: [[(" ", ""), *line] for line in rendered(text, width - 2)]))

    def action_ask(self, request: str) -> None:
        with self._telling_failures():
            if self._focus is None:
                raise OptionError("there is no run to ask")
            self.notify(ask(self._focus.opened.run, request).capitalize())

    def action_pause(self) -> None:
        self.action_ask("resume" if self._focus and self._focus.opened.run.state == "paused" else "pause")

    def action_switch_theme(self) -> None:
        self.theme = (themes.LIGHT if self.current_theme.dark else themes.DARK).name

    def action_help(self) -> None:
        palette = key("ctrl+p", "", "the command palette")
        rows = key("↑↓", "", "move; also page, home, end")
        sections = [("Everywhere", [rows, *_bindings(Browser), palette])]
        sections[:0] = [(self.view.LABEL, _bindings(type(self.view)))] if self.view else []
        listed = [(title, [each for each in bindings if each.tooltip]) for title, bindings in sections]
        self.push_screen(Page(partial(bars.help_lines, listed)))

    @property
    def _shown_index(self) -> int:
        return VIEWS.index(type(self.view)) if self.view else -1

    async def _show(self, kind: type[View], focus: Focus) -> None:
        if kind not in self._views:
            self._views[kind] = kind(focus)
        view, before = self._views[kind], self.view
        view.is_reading = not focus.opened.course.has_caught_up
        if view.is_reading:
            self.follower.wake()
        with self.batch_update():
            if not view.is_attached:
                await self._body.mount(view)
            if before and before is not view:
                before.display = False
            self.view, view.display = view, True
            with self._telling_failures():
                view.update()

    def _chosen_finding(self) -> tuple[View, Finding]:
        if self.view is None or (finding := self.view.finding()) is None:
            raise OptionError("there is no finding here")
        return self.view, finding

    @contextmanager
    def _telling_failures(self) -> Iterator[None]:
        try:
            yield
        except (ProbeError, OSError, SuspendNotSupported) as error:
            self.notify(str(error), severity="error", timeout=10)

    def _tab_choices(self, width: int) -> list[tuple[Line, str]]:
        return bars.tabs([view.LABEL for view in VIEWS], self._shown_index, width)

    def _key_choices(self, width: int) -> list[tuple[Line, str]]:
        own = _bindings(type(self.view)) if self.view else []
        bindings = [each for each in (*own, *_bindings(Browser)) if each.description]
        hints = [
            (bars.key_of(each), each.description, f"simulate_key({each.key.split(',')[0]!r})") for each in bindings
        ]
        return bars.key_hints(hints, width)

    def _draw_no_run(self, width: int, height: int) -> list[Line]:
        if self.follower.problem:
            return paragraphs(["This run cannot be read", self.follower.problem, "Press o to open another."], width)
        start = "Start one in another terminal, and it will show here at once:"
        return paragraphs([f"There is no run in {self.follower.place} yet", start, "probe run train.py"], width)


def _bindings(kind: type[View | Browser]) -> list[Binding]:
    """Ours alone, without Textual's."""
    own = (vars(each).get("BINDINGS", ()) for each in reversed(kind.__mro__) if issubclass(each, View | Browser))
    return [binding for bindings in own for binding in bindings if isinstance(binding, Binding)]
