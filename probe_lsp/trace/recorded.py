"""What a user chose to record. It lies in files of its own beside the segments, so thinning and rules never meet it."""

from collections.abc import Callable, Iterator
from enum import IntFlag
from pathlib import Path
from typing import Literal

import msgspec

from probe_lsp.trace.framing import FrameReader
from probe_lsp.trace.limits import Count, Many, Name, Number, Shape, Shaped
from probe_lsp.trace.stats import Packed

RECORDED = "recorded.msgpack"
Kind = Literal["operator", "module", "saved"]
Plain = bool | int | float | str | None
# In place of a file's number: the tensor was chosen, but could not be stored.
LEFT_OUT = -1


class Side(IntFlag):
    """What is recorded of a call."""

    INPUTS = 1
    OUTPUTS = 2
    INPUT_GRADIENTS = 4
    OUTPUT_GRADIENTS = 8


class _Part(msgspec.Struct, array_like=True, frozen=True):
    pass


class _Record(msgspec.Struct, array_like=True, frozen=True, tag=str.lower):
    pass


class Argument(_Part, frozen=True):
    """An input or output, such as `0`, `1.logits` or `weight`: the tensor in this row, or else a plain value."""

    name: str
    row: Number | None
    plain: Plain = None


class RecordedCall(_Part, frozen=True):
    """`name` is an operator's, a module's class, or the one given to `save`. `depth` counts the calls around it."""

    kind: Kind
    name: str
    module: Name
    site: Number
    depth: Count
    sides: Number
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    token: int | None = None


class Row(Shaped, frozen=True):
    """A tensor as it was at one time, or one backward pass's gradient of an earlier row.

    `node` is the tensor's in the step's graph, if the step is deep.
    """

    dtype: Name
    shape: Shape
    node: Number | None = None
    gradient_of: Number | None = None


class Outline(_Record, frozen=True):
    """Calls in the order in which they began. It is written again only when it has changed."""

    id: Number
    calls: Many[RecordedCall]
    rows: Many[Row]


class Recorded(_Record, frozen=True):
    """The values of a step, or of a part of one. Each list has an item for every row, or is empty."""

    step: Number
    outline: Number
    stats: Packed
    checksums: Many[int | None] = []
    # The number of the file that holds the tensor, under its row's number, or `LEFT_OUT`.
    files: Many[Number | None] = []


def tensor_file(process: Path, number: int) -> Path:
    return process / f"recorded-{number:06d}.safetensors"


def read_recorded(
    process: Path, on_damage: Callable[[str], object] = lambda gap: None
) -> Iterator[tuple[Outline, Recorded]]:
    """In the order of writing."""
    reader = FrameReader[Outline | Recorded](process / RECORDED, Outline | Recorded)
    outline = None
    for record in reader:
        if isinstance(record, Outline):
            outline = record
        elif outline and outline.id == record.outline:
            yield outline, record
    if reader.damaged:
        on_damage(f"damaged records in {process.name}/{RECORDED} were passed over")
