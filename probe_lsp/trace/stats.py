"""Statistics of one tensor, and their packed form."""

from __future__ import annotations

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
