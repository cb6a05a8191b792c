"""Statistics of one tensor, and their packed form."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec


class Stats(NamedTuple):
    """The first four describe the finite elements, and are NaN if there are none. The rest count elements."""

    min: float
    max: float
    mean: float
    norm: float
    nan: float
    posinf: float
    neginf: float
    zero: float

    @property
    def inf(self) -> float:
        return self.posinf + self.neginf

    @property
    def nonfinite(self) -> bool:
        return self.nan + self.posinf + self.neginf > 0

    @property
    def peak(self) -> float:
        return max(abs(self.min), abs(self.max))


class UpdateStats(NamedTuple):
    """What one step did to one weight. The first five are estimates from a sample of its elements."""

    # Norms: of the weight before the step, of its change in the step, and of its change since the last such step.
    weight: float
    update: float
    drift: float
    # Shares of its elements: with a gradient but unchanged, and without a gradient for several such steps.
    lost: float
    idle: float
    # Norms of its gradient: after backward (NaN if it has none), and as its optimizer stepped (NaN if none did).
    gradient: float
    applied: float
    rate: float
    # 1 or 0: whether the applied gradient still held the last step's, and whether it requires a gradient.
    stale: float
    trainable: float
    # Its node in the step's graph; NaN if no call was seen to use it.
    node: float

    @property
    def ratio(self) -> float:
        """The update's size for the weight's; NaN for a weight of zeros."""
        return self.update / self.weight if self.weight else math.nan


_SMALLEST_FLOAT32 = 2.0**-126
COLUMNS = len(Stats._fields)
UNMEASURED = Stats(*[math.nan] * COLUMNS)


class Packed(msgspec.Struct, array_like=True, frozen=True):
    """Little-endian floats: 32 bits wide, or 64 where a value lies outside float32's normal range."""

    wide: bool
    data: bytes

    @classmethod
    def of(cls, numbers: Sequence[float]) -> Packed:
        try:
            if not any(map(_SMALLEST_FLOAT32.__gt__, filter(None, map(abs, numbers)))):
                return cls(False, struct.pack(f"<{len(numbers)}f", *numbers))
        except OverflowError:
            pass
        return cls(True, struct.pack(f"<{len(numbers)}d", *numbers))

    def numbers(self) -> tuple[float, ...]:
        width, code = (8, "d") if self.wide else (4, "f")
        return struct.unpack_from(f"<{len(self.data) // width}{code}", self.data)

    def rows(self) -> list[Stats]:
        numbers = self.numbers()
        return [Stats(*numbers[end - COLUMNS : end]) for end in range(COLUMNS, len(numbers) + 1, COLUMNS)]

    def update_rows(self) -> list[UpdateStats]:
        numbers, width = self.numbers(), len(UpdateStats._fields)
        return [UpdateStats(*numbers[end - width : end]) for end in range(width, len(numbers) + 1, width)]
