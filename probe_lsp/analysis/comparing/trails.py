"""One process's records, gathered into the steps that a comparison takes in turn."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

from probe_lsp.analysis.comparing.distance import Seen
from probe_lsp.analysis.comparing.names import bare
from probe_lsp.analysis.streams import cursor_of
from probe_lsp.trace import msprobe_layout
from probe_lsp.trace.calls import Call, Signature
from probe_lsp.trace.packed_graph import DAMAGE, WITH_PACKED_GRAPHS, PackedGraph
from probe_lsp.trace.recorded import read_recorded, tensor_file
from probe_lsp.trace.records import (
    Deep,
    Graph,
    GraphNode,
    Header,
    Model,
    Parameters,
    Record,
    Site,
    Step,
    Weight,
    Weights,
)
from probe_lsp.trace.sketches import SPOTS, Setup
from probe_lsp.trace.snapshots import Snapshots
from probe_lsp.trace.stats import UNMEASURED, Packed, Stats, UpdateStats
lazy from probe_lsp.analysis.imported.readers import importer_of

_KINDS = (Header, Site, Model, Parameters, Weights, Signature, Setup, Graph, Deep, Step)


class Stored(NamedTuple):
    """A whole tensor: a `.pt` file, or one key of a safetensors file."""

    file: Path
    key: str | None = None


class Detail(NamedTuple):
    checksum: int | None
    stored: Stored | None


Details = dict[int, Detail]


class Trail:
    """What has been defined so far, with ways to a file's snapshot and to a step's checksums and saved tensors."""

    def __init__(self, lines_of: Callable[[str], Sequence[str] | None], details_of: Callable[[int], Details]) -> None:
        self.lines_of, self.details_of = lines_of, details_of
        self.header: Header | None = None
        self.sites: dict[int, Site] = {}
        self.setups: list[Setup] = []
        self.parameters: dict[int, list[str]] = {}
        self.weights: dict[int, Weights] = {}
        self.signatures: dict[tuple[int, str], list[Call]] = {}
        # A model that is part of no other goes by its class's name.
        self.roots: set[str] = set()
        self.autocasts: set[str] = set()
        self.first_training_step: int | None = None
        self._places: tuple[object, dict[str, int]] = (None, {})
        self._graph: Graph | None = None
        self._deep: tuple[Graph, Deep] | None = None

    @property
    def rank(self) -> int:
        return self.header.rank if self.header else 0

    @property
    def is_imported(self) -> bool:
        return self.header is not None and "msprobe" in self.header.versions

    def site(self, number: int | None) -> Site | None:
        return None if number is None else self.sites.get(number)

    def places_of(self, step: Step) -> dict[str, int]:
        """Each parameter's place among all the gradient norms of a step."""
        sizes = [(key, len(packed.data) // (8 if packed.wide else 4)) for key, packed in step.gradient_norms]
        if (sizes, len(self.parameters)) != self._places[0]:
            starts = accumulate((size for _, size in sizes), initial=0)
            named = (
                zip(self.parameters.get(key, ()), range(start, start + size), strict=False)
                for (key, size), start in zip(sizes, starts, strict=False)
            )
            self._places = (sizes, len(self.parameters)), dict(numbered(chain.from_iterable(named)))
        return self._places[1]

    def add(self, record: Record) -> Iterator[Taken]:
        """The steps that this record completes."""
        match record:
            case Step():
                if record.training and self.first_training_step is None:
                    self.first_training_step = record.number
                if self._deep and self._deep[1].step != record.number:
                    yield from self.flush()
                deep, self._deep = self._deep, None
                yield Taken(self, record, *(deep or ()))
            case Deep() if self._graph and self._graph.id == record.graph:
                yield from self.flush()
                self._deep = (self._graph, record)
            case Graph() if record != self._graph:
                self._graph = record
            case Site():
                self.sites[record.id] = record
            case Signature():
                self.signatures.setdefault((record.site, record.op), []).append(record.call)
                self.autocasts.add(str(record.call.autocast).removeprefix("torch."))
            case Parameters():
                self.parameters[record.id] = record.names
            case Weights():
                self.weights[record.id] = record
            case Model():
                self.roots.update(path for path, kind in record.modules[:1] if path == kind)
            case Setup():
                self.setups.append(record)
            case Header():
                self.header = record

    def flush(self) -> Iterator[Taken]:
        """A deep step whose own record was thinned out, or never written."""
        if deep := self._deep:
            self._deep = None
            is_training = any(row.nan == row.nan for row in deep[1].gradients.rows())
            yield Taken(self, Step(deep[1].step, 0.0, is_training), *deep)


class Taken:
    """One step of one process. It has no nodes unless it was deep."""

    def __init__(self, trail: Trail, step: Step, graph: Graph | None = None, deep: Deep | None = None) -> None:
        self.trail, self.step, self.graph, self.deep = trail, step, graph, deep
        self.nodes: list[GraphNode] = graph.nodes if graph else []
        self.sketch = deep.sketch if deep else None
        self.loss_scale = step.loss_scale if step.loss_scale and 0 < step.loss_scale < math.inf else 1.0

    def site(self, node: int) -> Site | None:
        return self.trail.sites.get(self.nodes[node].site)

    @cached_property
    def details(self) -> Details:
        return self.trail.details_of(self.step.number) if self.deep else {}

    @cached_property
    def values(self) -> list[Seen]:
        rows = self._rows(self.deep.values if self.deep else None)
        spots = spot_rows(self.sketch.spots if self.sketch else None, len(rows))
        return [Seen(node.dtype, node.shape, *each) for node, *each in zip(self.nodes, rows, spots, strict=True)]  # type: ignore[arg-type]

    @cached_property
    def gradients(self) -> list[Stats]:
        """As they would be without a loss scale."""
        rows, scale = self._rows(self.deep.gradients if self.deep else None), self.loss_scale
        return rows if scale == 1 else [Stats._make([*(each / scale for each in row[:4]), *row[4:]]) for row in rows]

    @cached_property
    def gradient_norms(self) -> dict[str, float]:
        norms = [norm for _, packed in self.step.gradient_norms for norm in packed.numbers()]
        return {name: abs(norms[place]) / self.loss_scale for name, place in self.trail.places_of(self.step).items()}

    def has_the_gradients_of(self, other: Taken) -> bool:
        """Bit for bit, which spares most steps of two runs that agree any closer look."""
        are_equal = (self.step.gradient_norms, self.loss_scale) == (other.step.gradient_norms, other.loss_scale)
        return are_equal and self.trail.parameters == other.trail.parameters

    @cached_property
    def updates(self) -> dict[str, tuple[Weight, UpdateStats]]:
        updates = self.deep.updates if self.deep else None
        weights = self.trail.weights.get(updates.weights) if updates else None
        rows = zip(weights.weights, updates.rows.update_rows(), strict=False) if weights and updates else ()
        return dict(numbered((weight.name, (weight, row)) for weight, row in rows))

    def updater_site(self, weight: Weight) -> Site | None:
        weights = self.trail.weights.get(self.deep.updates.weights) if self.deep and self.deep.updates else None
        updater = dict(enumerate(weights.updaters if weights else ())).get(
            -1 if weight.updater is None else weight.updater
        )
        return self.trail.site(updater.stepped if updater and updater.stepped is not None else weight.site)

    def _rows(self, packed: Packed | None) -> list[Stats]:
        rows = packed.rows()[: len(self.nodes)] if packed else []
        return rows + [UNMEASURED] * (len(self.nodes) - len(rows))


def numbered[T](items: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    """Two models may each have a weight of one name."""
    counts: dict[str, int] = {}
    for name, item in items:
        counts[name] = count = counts.get(name, 0) + 1
        yield bare(name) + (f" ({count})" if count > 1 else ""), item


def spot_rows(packed: Packed | None, count: int) -> list[tuple[float, ...] | None]:
    numbers = packed.numbers() if packed else ()
    rows = (numbers[row * SPOTS : (row + 1) * SPOTS] for row in range(count))
    return [row if len(row) == SPOTS and not all(map(math.isnan, row)) else None for row in rows]


def read_steps(process: Path) -> Iterator[Taken]:
    snapshots = Snapshots()
    details_of = _dumped_details(process) if msprobe_layout.is_process(process) else _Recorded(process).at
    trail = Trail(lambda file: snapshots.lines_of(file, [(process, 0)]), details_of)
    cursor, packed = cursor_of(process, kinds=_KINDS), None
    cursor.record_type = WITH_PACKED_GRAPHS
    for record in cursor:
        if type(record) is not PackedGraph:
            yield from trail.add(record)
        elif record != packed:
            packed = record
            with suppress(*DAMAGE):
                yield from trail.add(record.whole())
    yield from trail.flush()


def _dumped_details(process: Path) -> Callable[[int], Details]:
    importer = importer_of(process)

    def details(step: int) -> Details:
        folder, tensors = importer.details.get(step, (process, []))
        return {
            node: Detail(
                _checksum(each.checksum), Stored(folder / "dump_tensor_data" / each.file) if each.file else None
            )
            for node, each in enumerate(tensors)
        }

    return details


def _checksum(text: str | None) -> int | None:
    try:
        return int(text or "", 16)
    except ValueError:
        return None


class _Recorded:
    def __init__(self, process: Path) -> None:
        self._process = process

    def at(self, step: int) -> Details:
        return self._by_step.get(step, {})

    @cached_property
    def _by_step(self) -> dict[int, Details]:
        by_step: dict[int, Details] = {}
        for outline, recorded in read_recorded(self._process):
            checksums, files = dict(enumerate(recorded.checksums)), dict(enumerate(recorded.files))
            for number, row in enumerate(outline.rows if checksums or files else ()):
                if row.node is not None and row.gradient_of is None:
                    file = files.get(number)
                    stored = None if file is None else Stored(tensor_file(self._process, file), str(number))
                    by_step.setdefault(recorded.step, {})[row.node] = Detail(checksums.get(number), stored)
        return by_step
