"""A run's recorded calls and saved values, put together for reading. No tensor is loaded."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from probe_lsp.analysis.operators import canonical
from probe_lsp.recording_plan import Plan
from probe_lsp.selection import Names
from probe_lsp.trace import layout
from probe_lsp.trace.reader import Cursor
from probe_lsp.trace.recorded import (
    LEFT_OUT,
    RECORDED,
    Argument,
    Outline,
    Plain,
    Recorded,
    RecordedCall,
    Side,
    read_recorded,
    tensor_file,
)
from probe_lsp.trace.records import Header, Location, Site
from probe_lsp.trace.stats import Stats

FILTERS = ("steps", "ranks", "tokens", "modules")


class Value(NamedTuple):
    """A tensor if it has a dtype, and otherwise `plain`. There is a gradient for each backward pass that reached it."""

    name: str
    plain: Plain = None
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    stats: Stats | None = None
    checksum: int | None = None
    file: Path | None = None
    key: str = ""
    is_left_out: bool = False
    gradients: list[Value] = []  # noqa: RUF012


class Entry(NamedTuple):
    step: int
    rank: int
    call: RecordedCall
    site: Site | None
    inputs: list[Value]
    outputs: list[Value]

    @property
    def place(self) -> Location | None:
        return (self.site.user or self.site.library) if self.site else None


def entries(run: Path, names: Names, filters: Plan, on_damage: Callable[[str], object]) -> Iterator[Entry]:
    """By step, then by rank, then in the order in which the calls began."""
    return heapq.merge(
        *(_entries_of(each, names, filters, on_damage) for each in layout.processes(run)),
        key=attrgetter("step", "rank"),
    )


def _entries_of(process: Path, names: Names, filters: Plan, on_damage: Callable[[str], object]) -> Iterator[Entry]:
    if not (process / RECORDED).exists():
        return
    rank, sites = 0, {}
    for record in Cursor(process, kinds=(Header, Site)):
        if isinstance(record, Header):
            rank = record.rank
        elif isinstance(record, Site):
            sites[record.id] = record
    if filters.ranks is not None and rank not in filters.ranks:
        return
    for outline, recorded in sorted(read_recorded(process, on_damage), key=lambda pair: pair[1].step):
        is_chosen = filters.steps is None or recorded.step in filters.steps
        if is_chosen and (calls := [each for each in outline.calls if _passes(each, names, filters)]):
            rows = _Rows(process, outline, recorded)
            for call in calls:
                inputs = rows.values(call.inputs, call.sides & Side.INPUTS, call.sides & Side.INPUT_GRADIENTS)
                outputs = rows.values(call.outputs, call.sides & Side.OUTPUTS, call.sides & Side.OUTPUT_GRADIENTS)
                yield Entry(recorded.step, rank, call, sites.get(call.site), inputs, outputs)


def _passes(call: RecordedCall, names: Names, filters: Plan) -> bool:
    if filters.tokens is not None and (call.token is None or call.token not in filters.tokens):
        return False
    parts = call.module.split(".")
    around = (".".join(parts[: end + 1]) for end in range(len(parts)))
    if filters.modules and not any(filters.modules.match_module(path, path) for path in around):
        return False
    if call.kind == "module":
        return names.match_module(call.module, call.name)
    # A saved name may hold what a pattern would read as its own syntax, such as "h[0]".
    return call.name in names.patterns or names.match(call.name, *[canonical(call.name)] * (call.kind == "operator"))


class _Rows:
    def __init__(self, process: Path, outline: Outline, recorded: Recorded) -> None:
        self._process, self._rows, self._recorded = process, outline.rows, recorded
        self._stats = recorded.stats.rows()
        self._gradients: dict[int | None, list[int]] = defaultdict(list)
        for number, row in enumerate(outline.rows):
            self._gradients[row.gradient_of].append(number)

    def values(self, arguments: Sequence[Argument], with_values: int, with_gradients: int) -> list[Value]:
        """Calls share their tensors, so a row may hold more than was chosen of this call."""
        values = []
        for each in arguments:
            if each.row is None or (row := _at(self._rows, each.row)) is None:
                values.append(Value(each.name, each.plain))
                continue
            value = self._tensor(each.name, each.row) if with_values else Value(each.name, None, row.dtype, row.shape)
            gradients = [self._tensor(each.name, number) for number in self._gradients[each.row] if with_gradients]
            values.append(value._replace(gradients=gradients))
        return values

    def _tensor(self, name: str, number: int) -> Value:
        row, stats, file = self._rows[number], _at(self._stats, number), _at(self._recorded.files, number)
        return Value(
            name,
            None,
            row.dtype,
            row.shape,
            None if stats is None or math.isnan(stats.nan) else stats,
            _at(self._recorded.checksums, number),
            None if file is None or file < 0 else tensor_file(self._process, file),
            str(number),
            file == LEFT_OUT,
        )


def _at[T](items: Sequence[T], index: int) -> T | None:
    return items[index] if 0 <= index < len(items) else None
