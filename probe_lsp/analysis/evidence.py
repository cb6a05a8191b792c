"""What is known about a fault: the flow of non-finite values, from a replay or from a deep step."""

from dataclasses import dataclass, field
from typing import Literal

from probe_lsp.trace.records import Operand, Phase, Site

Symptom = Literal["loss", "output", "gradient", "weight", "state", "buffer", "crash"]
Kind = Literal["call", "data", "parameter", "buffer"]


@dataclass(slots=True)
class Argument:
    """A tensor or a number. `source` is the event whose non-finite values came through it into the output."""

    operand: Operand | None = None
    number: float | None = None
    source: int | None = None
    # A small constant that was added to this tensor to keep it from 0, and rounded away.
    lost_epsilon: float | None = None


@dataclass(slots=True)
class Event:
    """A non-finite tensor: made by a call, or found already there."""

    kind: Kind
    op: str
    output: Operand
    site: Site | None = None
    module: str | None = None
    phase: Phase = "forward"
    arguments: list[Argument] = field(default_factory=list)
    # Whether it is also non-finite in places where no argument is.
    fresh: bool = False
    rows: list[int] | None = None
    # A call whose inside was not seen, so that it is only where to look.
    is_opaque: bool = False
    # In one of torch's own derivatives, the arguments of the forward call, which `op` and `site` then describe.
    forward_arguments: list[Argument] | None = None


@dataclass(slots=True)
class Update:
    """The optimizer step that a fault showed up in."""

    optimizer: str
    settings: dict[str, float]
    gradient: Operand | None
    state: dict[str, Operand]


@dataclass(slots=True)
class Fault:
    """`name` is the parameter or buffer that went bad, and `site` the best location known without `events`."""

    symptom: Symptom
    step: int
    rank: int
    tensor: Operand | None = None
    name: str | None = None
    others: int = 0
    site: Site | None = None
    module: str | None = None
    events: list[Event] = field(default_factory=list)
    # The event that is the bad tensor itself; None when the flow is unknown, and `obstacle` says why.
    sink: int | None = None
    obstacle: str | None = None
    update: Update | None = None
    notes: list[str] = field(default_factory=list)
