"""What all views have in common."""

import dataclasses
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.message import Message
from textual.widget import Widget

from probe_lsp.analysis.browsing.branches import Branch
from probe_lsp.analysis.browsing.moment import Item, Moment
from probe_lsp.analysis.history import op_name
from probe_lsp.trace.records import Finding, Location
from probe_tui.focus import Focus
from probe_tui.lines import progress
from probe_tui.prose import paragraphs
from probe_tui.widgets import Canvas


def key(keys: str, action: str, does: str = "", hint: str = "", shown_as: str | None = None) -> Binding:
    """`does` is for the help and the command palette, and `hint` for the bar at the bottom."""
    return Binding(keys, action, hint, key_display=shown_as, tooltip=does)


def asking(binding: Binding) -> Binding:
    """For a key that opens a question. It acts at once, so that what is typed ahead goes into the answer."""
    return dataclasses.replace(binding, priority=True)


def name_of(item: Item, moment: Moment) -> str:
    if isinstance(item, Branch):
        return item.path or item.name
    node = moment.placement.nodes[item]
    if parameter := moment.parameters.get(item):
        return parameter[0].name
    return op_name(node.op) + (f" in {node.module}" if node.module else "")


class View(Widget):
    """Made for one run. It shows its parts, or else says why it has nothing to show."""

    LABEL: ClassVar[str]
    can_focus = True

    class Changed(Message):
        """The focus has moved, perhaps on to another view."""

        def __init__(self, view: type[View] | None = None) -> None:
            super().__init__()
            self.view = view

    def __init__(self, focus: Focus) -> None:
        super().__init__()
        self.at, self.opened = focus, focus.opened
        self.is_reading = True
        self._notice: list[str] = []
        self._blank = Canvas(lambda width, _: paragraphs(self._notice, width))
        self._blank.display = False

    def parts(self) -> list[Widget]:
        raise NotImplementedError

    def fill(self) -> list[str] | None:
        """Bring the parts up to date, or return what to say in their place."""
        raise NotImplementedError

    def place(self) -> Location | None:
        """The line to open in the editor."""
        finding = self.finding()
        return (finding.location or finding.library) if finding else None

    def finding(self) -> Finding | None:
        return next(iter(self.opened.report.findings), None)

    def compose(self) -> ComposeResult:
        yield from self.parts()
        yield self._blank

    def update(self) -> None:
        if self.opened.state == "reading":
            self._notice = ["Reading the run, which has no index", progress(self.opened.share_read())]
        else:
            self._notice = self.fill() or []
        for part in self.parts():
            part.display = not self._notice
            if isinstance(part, Canvas):
                part.redraw()
        self._blank.display = bool(self._notice)
        self._blank.redraw()
        usable = (part for part in self.parts() if part.can_focus and not self._notice)
        self.screen.set_focus(next(usable, self), scroll_visible=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """It has not been filled while the run is being read."""
        return self.opened.state != "reading"

    def changed(self, view: type[View] | None = None) -> None:
        self.post_message(self.Changed(view))

    def lacking(self, *notice: str) -> list[str]:
        """Why there is nothing to show, if that is not simply that it is too early."""
        if not self.opened.processes and self.opened.state == "starting":
            return ["The run is starting", "Its first step will show here as soon as the program has taken it."]
        return ["Reading the trace…"] if self.is_reading and self.opened.processes else list(notice)
