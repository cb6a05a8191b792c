"""Widgets that draw only the lines in sight, so that their cost does not grow with the run."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from probe_tui.lines import ACCENT, FAINT, Line, fit, heading, strip_of, width_of

LINES_IN_A_SCROLL = 3


class Lined(Widget):
    """It has no border or padding, and so can skip Textual's styling of each line, which is half of a frame's cost."""

    ALLOW_SELECT = False
    COMPONENT_CLASSES: ClassVar[set[str]] = {"cursor"}

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.auto_links = False

    def line_at(self, y: int, size: Size) -> tuple[Line, bool]:
        """And whether the cursor is on it."""
        raise NotImplementedError

    def render_lines(self, crop: Region) -> list[Strip]:
        # A frame may still be drawn between a widget's removal and the next layout.
        if not (self.is_attached and self.size):
            return [Strip.blank(crop.width)] * crop.height
        size, plain, background, filters = (
            self.size,
            self.rich_style,
            self.background_colors[1],
            self.get_line_filters(),
        )
        strips = []
        for y in crop.line_range:
            line, is_cursor = self.line_at(y, size)
            strip = strip_of(line, size.width, plain + self._cursor_style() if is_cursor else plain)
            for each in filters:
                strip = strip.apply_filter(each, background)
            strips.append(strip.crop(crop.x, crop.right))
        return strips

    def _cursor_style(self) -> Style:
        return Style(reverse=True) if self.app.no_color else self.get_component_rich_style("cursor")


class Canvas(Lined):
    """Shows what `draw` makes for a width and a height. If that is more lines than fit, it scrolls."""

    def __init__(self, draw: Callable[[int, int], list[Line]], id: str | None = None) -> None:
        super().__init__(id)
        self.top = 0
        self._draw = draw
        self._drawn: tuple[tuple[int, int], list[Line]] | None = None

    def redraw(self, from_top: bool = False) -> None:
        self._drawn, self.top = None, 0 if from_top else self.top
        self.refresh()

    def scroll_by(self, lines: int) -> None:
        self.top = max(0, min(self.top + lines, len(self._lines(self.size)) - self.size.height + 1))
        self.refresh()

    def on_mouse_scroll_down(self) -> None:
        self.scroll_by(LINES_IN_A_SCROLL)

    def on_mouse_scroll_up(self) -> None:
        self.scroll_by(-LINES_IN_A_SCROLL)

    def line_at(self, y: int, size: Size) -> tuple[Line, bool]:
        lines = self._lines(size)
        row = y + self.top * (len(lines) > size.height)
        if 0 < y == size.height - 1 and row < len(lines) - 1:
            return [(f" ↓ {len(lines) - row} more lines (space)", FAINT)], False
        return lines[row] if row < len(lines) else [], False

    def turn_page(self) -> None:
        """After the last comes the first."""
        is_at_end = self.top + self.size.height >= len(self._lines(self.size))
        self.scroll_by(-self.top if is_at_end else self.size.height - 1)

    def _lines(self, size: Size) -> list[Line]:
        if self._drawn is None or self._drawn[0] != size:
            self._drawn = size, self._draw(*size)
        return self._drawn[1]


class Choices(Canvas):
    """One line of words that can be clicked, each with its action."""

    def __init__(self, choices: Callable[[int], list[tuple[Line, str]]], id: str) -> None:
        super().__init__(lambda width, _: [[span for line, _ in choices(width) for span in line]], id)
        self._choices = choices

    async def on_click(self, event: events.Click) -> None:
        x = event.x
        for line, action in self._choices(self.size.width):
            if (x := x - width_of(line)) < 0:
                if action:
                    await self.app.run_action(action)
                return


class Column[T](NamedTuple):
    """`width` is the least. Columns that `grow` share what is left, and the least `important` go if room is short."""

    title: str
    width: int
    cell: Callable[[T], Line]
    is_right: bool = False
    grow: int = 0
    important: int = 9


class Table[T](Lined, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home", "end(-1)"),
        Binding("end", "end(1)"),
        Binding("enter", "choose"),
    ]
    _HEAD = 2

    class Moved(Message):
        pass

    class Chosen(Message):
        def __init__(self, x: int) -> None:
            super().__init__()
            self.x = x

    class HeaderClicked(Message):
        def __init__(self, title: str) -> None:
            super().__init__()
            self.title = title

    def __init__(self) -> None:
        super().__init__()
        self.rows: Sequence[T] = ()
        self.cursor = self._top = 0
        self._columns: list[Column[T]] = []
        self._title: Line = []
        self._fitted: tuple[int, list[Column[T]]] = (0, [])
        self._lines: dict[int, Line] = {}

    @property
    def current(self) -> T | None:
        return self.rows[self.cursor] if self.rows else None

    def show(self, title: Line, columns: list[Column[T]], rows: Sequence[T], cursor: int | None = None) -> None:
        self._title, self._columns, self.rows, self._fitted = title, columns, rows, (-1, [])
        self._place_cursor(self.cursor if cursor is None else cursor)
        self.refresh()

    def move_to(self, row: int) -> None:
        top, before = self._top, self.cursor
        self._place_cursor(row)
        changed = (0, before - top + self._HEAD, self.cursor - top + self._HEAD) if top == self._top else ()
        self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))
        self.post_message(self.Moved())

    def action_move(self, rows: int) -> None:
        self.move_to(self.cursor + rows)

    def action_page(self, direction: int) -> None:
        self._top += direction * self._height
        self.action_move(direction * self._height)
        self.refresh()

    def action_end(self, direction: int) -> None:
        self.action_move(direction * len(self.rows))

    def action_choose(self, x: int = 0) -> None:
        if self.rows:
            self.post_message(self.Chosen(x))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(LINES_IN_A_SCROLL)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-LINES_IN_A_SCROLL)

    def on_click(self, event: events.Click) -> None:
        row = self._top + event.y - self._HEAD
        if event.y == self._HEAD - 1:
            x = event.x - 1
            if column := next((each for each in self._fitted[1] if (x := x - each.width - 1) < 0), None):
                self.post_message(self.HeaderClicked(column.title))
        elif event.y and row == self.cursor:
            self.action_choose(event.x)
        elif event.y and row < len(self.rows):
            self.move_to(row)

    def on_resize(self) -> None:
        top = self._top
        self._place_cursor(self.cursor)
        if top != self._top:
            self.refresh()

    def line_at(self, y: int, size: Size) -> tuple[Line, bool]:
        row, count = self._top + y - self._HEAD, len(self.rows)
        if self._fitted[0] != size.width:
            self._fitted, self._lines = (size.width, _fitting(self._columns, size.width - 1)), {}
        if y == 0:
            place = [(f"{self.cursor + 1:,} of {count:,}", FAINT)] if count > size.height - self._HEAD else []
            return heading(self._title, size.width, place), False
        if y < self._HEAD:
            return [(" ", ""), *self._cells(lambda each: [(each.title, f"bold {FAINT}")])], False
        if row >= count:
            return [], False
        if row not in self._lines:
            self._lines[row] = self._cells(lambda each: each.cell(self.rows[row]))
        return [("▌" if row == self.cursor else " ", ACCENT), *self._lines[row]], row == self.cursor

    @property
    def _height(self) -> int:
        return max(self.size.height - self._HEAD, 1)

    def _cells(self, cell: Callable[[Column[T]], Line]) -> Line:
        return [span for each in self._fitted[1] for span in (*fit(cell(each), each.width, each.is_right), (" ", ""))]

    def _place_cursor(self, row: int) -> None:
        self.cursor, height = max(0, min(row, len(self.rows) - 1)), self._height
        if self.size.height:
            is_far = not self._top - 1 <= self.cursor <= self._top + height
            top = self.cursor - height // 2 if is_far else min(max(self._top, self.cursor - height + 1), self.cursor)
            self._top = max(0, min(top, len(self.rows) - height))
        self._lines = {key: line for key, line in self._lines.items() if self._top <= key < self._top + height}


def _fitting[T](columns: list[Column[T]], width: int) -> list[Column[T]]:
    kept = list(columns)
    while (room := width - sum(each.width + 1 for each in kept)) < 0 and len(kept) > 1:
        kept.remove(min(reversed(kept), key=lambda each: each.important))
    shares = sum(each.grow for each in kept) or 1
    return [each._replace(width=max(each.width + room * each.grow // shares, 1)) for each in kept]
