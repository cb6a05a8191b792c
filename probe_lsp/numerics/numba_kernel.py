"""One pass over float32 values in memory, compiled by Numba. Importing it costs half a second and 100 MB."""

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

# Few enough values for float32 sums to stay accurate.
_BLOCK = 8192


@intrinsic
def _as_pointer(context, address):
    pointer = types.CPointer(types.float32)
    return pointer(address), lambda target, builder, _, args: builder.inttoptr(args[0], target.get_value_type(pointer))


def _extreme(comparison):
    """Python's own min and max keep the loop from being vectorised. What this gives for a NaN is never used."""

    def generate(target, builder, signature, args):
        flags = ("nnan", "nsz")
        return builder.select(builder.fcmp_ordered(comparison, *args, flags=flags), *args, flags=flags)

    return intrinsic(lambda context, one, other: (types.float32(one, other), generate))


_lower, _higher = _extreme("<"), _extreme(">")


@numba.njit("UniTuple(float64, 5)(intp, intp)", fastmath={"reassoc", "contract", "nsz"}, nogil=True, cache=True)
def scan(address, count):
    """Min, max, sum, sum of squares and the number of zeros. A NaN or an infinity shows in the squares."""
    low, high = np.float32(np.inf), np.float32(-np.inf)
    total = squares = zeros = 0.0
    for start in range(0, count, _BLOCK):
        block = numba.carray(_as_pointer(address + 4 * start), min(_BLOCK, count - start))
        block_total, block_squares, block_zeros = np.float32(0), np.float32(0), np.float32(0)
        for index in range(block.size):
            value = block[index]
            low, high = _lower(value, low), _higher(value, high)
            block_total += value
            block_squares += value * value
            block_zeros += np.float32(value == 0)
        total += block_total
        squares += block_squares
        zeros += block_zeros
    return float(low), float(high), total, squares, zeros
