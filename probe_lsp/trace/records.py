"""Everything that a trace can hold. docs/trace-format.md describes each field.

Records are stored as arrays, so a field is only ever added at the end, with a default.
"""

import zlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from probe_lsp.trace.calls import Signature
from probe_lsp.trace.limits import LONGEST_LIST, ByName, Count, Many, Name, Number, Position, Shape, Shaped
from probe_lsp.trace.sketches import Setup, Sketch
from probe_lsp.trace.stats import Packed, Stats

Severity = Literal["error", "warning", "info"]
Phase = Literal["forward", "backward", "update"]
# `unreadable` is a file that its writer may yet finish.
GapKind = Literal["unwatched", "damaged", "unreadable"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
# In characters. A longer file gets no snapshot.
LARGEST_SOURCE = 2 << 20


class _Part(msgspec.Struct, array_like=True, frozen=True):
    pass


class _Record(msgspec.Struct, array_like=True, frozen=True, tag=str.lower):
    pass


class Location(_Part, frozen=True):
    """An expression. Lines and columns are 1-based characters, and the end column is one past its last."""

    file: Name
    line: Position
    column: Position
    end_line: Position
    end_column: Position
    text: Name


class Header(_Record, frozen=True):
    rank: Number
    world_size: Count
    pid: Number
    host: Name
    started: float
    program: Name
    directory: Name
    versions: ByName[str]
    deep: Name


class Source(_Record, frozen=True):
    file: Name
    deflated: bytes

    def lines(self) -> list[str]:
        """Empty if the record is damaged."""
        try:
            # A character takes up to four bytes.
            content = zlib.decompressobj().decompress(self.deflated, 4 * LARGEST_SOURCE)
        except zlib.error:
            return []
        return content.decode(errors="replace")[:LARGEST_SOURCE].split("\n")


class Site(_Record, frozen=True):
    """Where a call was made: the innermost frames in the user's project and, below that, in a library."""

    id: Number
    user: Location | None
    library: Location | None


class Model(_Record, frozen=True):
    """The path and class name of each module under a root module, parents first."""

    modules: Many[tuple[Name, Name]]
    # For each module: the name in its `class` statement, unless that is torch's, and the site where it was built.
    classes: Many[Location | None] = []
    built: Many[Number | None] = []


class Parameters(_Record, frozen=True):
    id: Number
    names: Many[Name]


class Step(_Record, frozen=True):
    number: Number
    time: float
    training: bool
    loss: float | None = None
    loss_scale: float | None = None
    skipped: bool = False
    # For each set of parameters that got gradients: its id and their gradient norms, before unscaling.
    gradient_norms: Many[tuple[Number, Packed]] = []


class GraphNode(Shaped, frozen=True):
    """One tensor of a deep step. `inputs` are earlier nodes, or the call's numbers as floats."""

    op: Name
    site: Number
    module: Name
    inputs: Annotated[tuple[Number | float, ...], Meta(max_length=LONGEST_LIST)]
    dtype: Name
    shape: Shape


class Graph(_Record, frozen=True):
    id: Number
    nodes: Many[GraphNode]
    # How often each module was called.
    calls: ByName[Count] = {}
    # The nodes that outermost calls of modules returned.
    outputs: Many[Number] = []


class Weight(Shaped, frozen=True):
    """`slot` is its place in a step's gradient norms, if a model has registered it. `updater` is its optimizer."""

    name: Name
    module: Name
    dtype: Name
    shape: Shape
    site: Number | None
    slot: tuple[Number, Number] | None
    updater: Number | None
    training: bool


class Updater(_Part, frozen=True):
    """An optimizer, with the sites where it was built and where it steps."""

    name: Name
    built: Number | None
    stepped: Number | None
    # False if it may make up for rounding, as master weights, Kahan summation and stochastic rounding do.
    rounds_each_step: bool


class Weights(_Record, frozen=True):
    id: Number
    weights: Many[Weight]
    updaters: Many[Updater]


class Updates(_Part, frozen=True):
    """A row of `UpdateStats` for each weight in the `Weights` with this id, after so many backward passes."""

    weights: Number
    passes: Count
    rows: Packed


class Deep(_Record, frozen=True):
    """A row of statistics for each node of a graph, and another for its gradient."""

    step: Number
    graph: Number
    values: Packed
    gradients: Packed
    faulty: bool
    updates: Updates | None = None
    sketch: Sketch | None = None


class LayerAtSpike(_Part, frozen=True):
    """The root mean square of a module's output: for the samples that made a spike, and for the others."""

    module: Name
    site: Number
    blamed: float
    others: float


class Spike(_Record, frozen=True):
    """A loss far above the recent ones, and what a replay showed. `rows` of the batch make up `share` of it."""

    step: Number
    loss: float
    recent_high: float
    highest: float
    site: Number
    batch_size: Count = 0
    rows: Many[Number] = []
    share: float = 0.0
    layers: Many[LayerAtSpike] = []
    obstacle: str | None = None


class PerturbedCall(_Part, frozen=True):
    """The worst of `calls` calls of one operator at one site in one module. Errors are norm-wise and relative.

    For `layout`, `variant` names the layout, `seconds` is its time and `own_seconds` that of the call as it was.
    """

    site: Number
    module: Name
    op: Name
    phase: Phase
    dtype: Name
    calls: Count
    error: float
    input_error: float
    bits_lost: float
    variant: Name = ""
    seconds: float = 0.0
    own_seconds: float = 0.0


class Perturbed(_Record, frozen=True):
    """One mode's results for one step: each call's error, each module's, and how many calls a limit left out."""

    step: Number
    mode: Name
    calls: Many[PerturbedCall]
    modules: ByName[float]
    skipped: Count = 0


class Related(_Part, frozen=True):
    location: Location
    message: str


class Operand(Shaped, frozen=True):
    dtype: Name
    shape: Shape
    stats: Stats


class Finding(_Record, frozen=True):
    id: Name
    rule: Name
    severity: Severity
    step: Number
    last_step: Number
    rank: Number
    phase: Phase
    what: str
    remedy: str
    location: Location | None = None
    library: Location | None = None
    # False when the location is only the call that surrounds the fault.
    exact: bool = True
    module: Name | None = None
    op: Name | None = None
    notes: Many[str] = []
    inputs: Many[Operand] = []
    rows: Many[Number] = []
    related: Many[Related] = []
    tensors: Name | None = None
    count: Count = 1
    # The id of an inexact finding that this one has now located.
    replaces: Name | None = None


class Repeat(_Record, frozen=True):
    """A finding, or what follows from it, was seen in `times` more steps, the last of them `step`."""

    finding: Name
    step: Number
    times: Count = 1


class Gap(_Record, frozen=True):
    text: str
    kind: GapKind = "unwatched"


class Omitted(_Record, frozen=True):
    """Stands for routine records that were thinned out, or dropped while the disk was slow."""

    steps: Count = 0
    inference_steps: Count = 0
    deep_steps: Count = 0


class End(_Record, frozen=True):
    time: float


_Definition = Header | Setup | Source | Site | Model | Parameters | Weights | Graph | Signature
Record = _Definition | Step | Deep | Spike | Perturbed | Finding | Repeat | Gap | Omitted | End


def omission_of(records: list[Record]) -> Omitted:
    steps = inference_steps = deep_steps = 0
    for record in records:
        if isinstance(record, Step):
            steps += record.training
            inference_steps += not record.training
        elif isinstance(record, Deep):
            deep_steps += 1
        elif isinstance(record, Omitted):
            steps += record.steps
            inference_steps += record.inference_steps
            deep_steps += record.deep_steps
    return Omitted(steps, inference_steps, deep_steps)
