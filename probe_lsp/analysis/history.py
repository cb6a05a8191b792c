"""What each expression produced in a process's deep steps, in bounded memory however long the run."""

import math
import struct
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from probe_lsp.analysis import perturbed
from probe_lsp.analysis.deep_flow import CHANGED, DATA, OPAQUE, PARAMETER
from probe_lsp.analysis.operators import canonical
from probe_lsp.analysis.streams import cursor_of
from probe_lsp.trace.packed_graph import DAMAGE, WITH_PACKED_GRAPHS, PackedGraph
from probe_lsp.trace.reader import Slices
from probe_lsp.trace.records import (
    Deep,
    Gap,
    Graph,
    GraphNode,
    Header,
    Location,
    Model,
    Parameters,
    Perturbed,
    Record,
    Site,
    Step,
)
from probe_lsp.trace.stats import COLUMNS, UNMEASURED, Packed, Stats

MOST_KEPT_STEPS = 48
# A large graph gets fewer steps.
MOST_KEPT_BYTES = 16 << 20
FEWEST_KEPT_STEPS = 3
_ROWS = {False: struct.Struct(f"<{COLUMNS}f"), True: struct.Struct(f"<{COLUMNS}d")}


def op_name(op: str) -> str:
    return canonical(op.removeprefix(OPAQUE))


class Result(NamedTuple):
    """What one evaluation of an expression gave."""

    node: GraphNode
    value: Stats
    gradient: Stats

    @property
    def op(self) -> str:
        return op_name(self.node.op)


class Layout:
    """A graph, and which of its nodes are the results of which expression."""

    def __init__(self, graph: Graph, sites: dict[int, Site]) -> None:
        self.graph, self._sites = graph, sites

    @cached_property
    def results(self) -> dict[Location, list[int]]:
        """An expression that calls into torch or a library makes many tensors in a row; the last is its result."""
        rows: dict[Location, list[int]] = {}
        previous: tuple[Location | None, ...] = (None, None)
        for row, node in enumerate(self.graph.nodes):
            if node.op not in (DATA, PARAMETER, CHANGED) and (site := self._sites.get(node.site)):
                for place, before in zip((site.user, site.library), previous, strict=True):
                    if place and place == before:
                        rows[place][-1] = row
                    elif place:
                        rows.setdefault(place, []).append(row)
                previous = (site.user, site.library)
        return rows


class Frame(NamedTuple):
    """One deep step."""

    deep: Deep
    layout: Layout

    def result(self, row: int) -> Result:
        return Result(self.layout.graph.nodes[row], _row(self.deep.values, row), _row(self.deep.gradients, row))

    def results_at(self, place: Location) -> list[Result]:
        return [self.result(row) for row in self.layout.results.get(place, ())]


class History:
    def __init__(self, process: Path) -> None:
        self.process = process
        # It grows with everything that there is to show.
        self.revision = 0
        self.cursor = cursor_of(process)
        self.cursor.record_type = WITH_PACKED_GRAPHS
        self._slices = Slices()
        self._start()

    def read(self, seconds: float = math.inf) -> bool:
        """Read what is new for about so long, and return whether that was all of it."""
        return self._slices.run(self._read, time.monotonic() + seconds)

    def latest(self, place: Location | None = None) -> Frame | None:
        """The newest step in which an expression ran. After a fault all is NaN, so a sound one is preferred."""
        faulty = None
        for frame in reversed(self.frames):
            if place is None or place in frame.layout.results:
                if not frame.deep.faulty:
                    return frame
                faulty = frame
        return faulty

    def perturbations_at(self, place: Location) -> list[str]:
        sites = (
            {site.id for site in self.sites.values() if place in (site.user, site.library)} if self.perturbed else ()
        )
        return perturbed.at_sites(self.perturbed, sites)

    def _read(self) -> Iterator[None]:
        if self.cursor.rewind():
            self._start()
        for record in self.cursor:
            if type(record) is PackedGraph or type(record) is Deep:
                yield from self._add_large(record)
            else:
                self._add(record)
            yield

    def _add_large(self, record: Graph | Deep) -> Iterator[None]:
        if isinstance(record, PackedGraph) and not (self._layout and self._layout.graph.id == record.id):
            try:
                record = yield from record.unpacked()
            except DAMAGE:
                self.damage.append(f"a damaged graph in {self.process.name} was passed over")
                return
        self._add(record)

    def _start(self) -> None:
        self.models: list[tuple[Model, Parameters]] = []
        self.places: dict[str, set[Location]] = {}
        # Each mode's newest step.
        self.perturbed: list[Perturbed] = []
        self.damage: list[str] = []
        self.sites: dict[int, Site] = {}
        self._layout: Layout | None = None
        self._parameters = Parameters(-1, [])
        self._keep_only([])
        self.revision += 1

    def _add(self, record: Record) -> None:
        if type(record) is Step:
            return
        match record:
            case Site():
                self.sites[record.id] = record
                for place in filter(None, (record.user, record.library)):
                    self.places.setdefault(place.file, set()).add(place)
            case Parameters():
                self._parameters = record
            case Model():
                self.models.append((record, self._parameters))
                self.revision += 1
            case Header():
                # An imported dump that was written over starts again.
                self._start()
            case Graph() if not self._layout or record.id != self._layout.graph.id:
                self._layout = Layout(record, self.sites)
            case Deep() if self._layout and self._layout.graph.id == record.graph:
                self._keep(Frame(replace(record, sketch=None), self._layout))
            case Perturbed():
                self.perturbed = perturbed.latest([*self.perturbed, record])
                self.revision += 1
            case Gap(kind="damaged"):
                self.damage.append(record.text)

    def _keep_only(self, frames: list[Frame]) -> None:
        # Evenly spread over the deep steps so far, and the newest.
        self.frames, self._deep_steps, self._stride = frames, len(frames), 1

    def _keep(self, frame: Frame) -> None:
        newest_was_off_beat = (self._deep_steps - 1) % self._stride
        if newest_was_off_beat and (self.frames[-1].deep.faulty or not frame.deep.faulty):
            self.frames.pop()
        size = len(frame.deep.values.data) + len(frame.deep.gradients.data)
        if len(self.frames) >= max(FEWEST_KEPT_STEPS, min(MOST_KEPT_STEPS, MOST_KEPT_BYTES // max(size, 1))):
            self.frames, self._stride = self.frames[::2], self._stride * 2
        self.frames.append(frame)
        self._deep_steps += 1
        self.revision += 1


def _row(packed: Packed, row: int) -> Stats:
    shape = _ROWS[packed.wide]
    is_there = (row + 1) * shape.size <= len(packed.data)
    return Stats(*shape.unpack_from(packed.data, row * shape.size)) if is_there else UNMEASURED
