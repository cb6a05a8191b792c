"""The bounds on what a record may hold. The decoder passes over one beyond them, so no reader has to look again.

They lie far above anything that a run writes, and keep sums, floats and the memory of a decoded record in range.
"""

import math
from typing import Annotated

import msgspec
from msgspec import Meta

LONGEST_LIST = 1 << 20
LONGEST_NAME = 4096
LONGEST_SHAPE = 256
LARGEST_EXTENT = 1 << 64

type Many[T] = Annotated[list[T], Meta(max_length=LONGEST_LIST)]
Name = Annotated[str, Meta(max_length=LONGEST_NAME)]
type ByName[T] = Annotated[dict[Name, T], Meta(max_length=LONGEST_LIST)]
Count = Annotated[int, Meta(ge=0, le=1 << 48)]
# An id, a rank or a step's number.
Number = Annotated[int, Meta(ge=-(1 << 48), le=1 << 48)]
# A line or a column. Editors take no larger one.
Position = Annotated[int, Meta(ge=0, lt=1 << 30)]
Shape = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=LONGEST_SHAPE)]


def extent_of(shape: tuple[int, ...]) -> int:
    """Its elements, with an empty dimension counted as 1."""
    return math.prod(filter(None, shape))


class Shaped(msgspec.Struct, array_like=True, frozen=True):
    """A part of a record that has a `shape`."""

    def __post_init__(self) -> None:
        shape = self.shape  # type: ignore[attr-defined]
        if (math.prod(shape) or extent_of(shape)) > LARGEST_EXTENT:
            raise ValueError("no tensor has so many elements")
