"""One launch that reads many tensors once each, through a table of pointers."""

import triton
import triton.language as tl

# The table has a row for each tensor.
_POINTER, _COUNT, _DTYPE, _FIRST_PROGRAM, _SHARE, TABLE_COLUMNS = (tl.constexpr(column) for column in range(6))


@triton.jit
def _add_to(output, low, high, total, squares, zeros):
    tl.atomic_min(output, low.to(tl.float64), sem="relaxed")
    tl.atomic_max(output + 1, high.to(tl.float64), sem="relaxed")
    tl.atomic_add(output + 2, total.to(tl.float64), sem="relaxed")
    tl.atomic_add(output + 3, squares.to(tl.float64), sem="relaxed")
    tl.atomic_add(output + 7, zeros.to(tl.float64), sem="relaxed")


@triton.jit
def _scan_exactly(values, start, end, output):
    """Any values, at any alignment, in float64."""
    LANES: tl.constexpr = 512
    low = tl.full([LANES], float("inf"), tl.float32)
    high = -low
    total = tl.zeros([LANES], tl.float64)
    squares = tl.zeros([LANES], tl.float64)
    zeros = tl.zeros([LANES], tl.int32)
    nans = tl.zeros([LANES], tl.int32)
    posinfs = tl.zeros([LANES], tl.int32)
    neginfs = tl.zeros([LANES], tl.int32)
    while start < end:
        index = start + tl.arange(0, LANES)
        inside = index < end
        x = tl.load(values + index, mask=inside, other=0.0).to(tl.float32)
        finite = inside & (tl.abs(x) < float("inf"))
        low = tl.minimum(low, tl.where(finite, x, float("inf")))
        high = tl.maximum(high, tl.where(finite, x, -float("inf")))
        wide = tl.where(finite, x, 0.0).to(tl.float64)
        total += wide
        squares += wide * wide
        zeros += (inside & (x == 0)).to(tl.int32)
        nans += (x != x).to(tl.int32)
        posinfs += (x == float("inf")).to(tl.int32)
        neginfs += (x == -float("inf")).to(tl.int32)
        start += LANES
    _add_to(output, tl.min(low), tl.max(high), tl.sum(total), tl.sum(squares), tl.sum(zeros))
    tl.atomic_add(output + 4, tl.sum(nans).to(tl.float64), sem="relaxed")
    tl.atomic_add(output + 5, tl.sum(posinfs).to(tl.float64), sem="relaxed")
    tl.atomic_add(output + 6, tl.sum(neginfs).to(tl.float64), sem="relaxed")


@triton.jit
def _scan(values, aligned, start, end, output, BLOCK: tl.constexpr):
    """Whole blocks of ordinary numbers in float32, at the speed of memory; whatever is left, exactly."""
    whole_end = start + (end - start) // BLOCK * BLOCK
    if aligned & (whole_end > start):
        LANES: tl.constexpr = BLOCK // 8
        offsets = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
        low = tl.full([LANES], float("inf"), tl.float32)
        high = -low
        total = tl.zeros([LANES], tl.float32)
        squares = tl.zeros([LANES], tl.float32)
        zeros = tl.zeros([LANES], tl.float32)
        position = start
        while position < whole_end:
            x = tl.load(tl.multiple_of(values + position, 16) + offsets).to(tl.float32)
            low = tl.minimum(low, tl.min(x, axis=1))
            high = tl.maximum(high, tl.max(x, axis=1))
            total += tl.sum(x, axis=1)
            squares += tl.sum(x * x, axis=1)
            zeros += tl.sum(tl.where(x == 0, 1.0, 0.0), axis=1)
            position += BLOCK
        lowest, highest, all_squares = tl.min(low), tl.max(high), tl.sum(squares)
        peak = tl.maximum(-lowest, highest)
        # A NaN, an infinity or an overflow shows in the squares, and tiny values would vanish from them.
        if (all_squares < float("inf")) & ((peak > 1e-15) | (peak == 0)):
            _add_to(output, lowest, highest, tl.sum(total), all_squares, tl.sum(zeros.to(tl.int32)))
            start = whole_end
    if start < end:
        _scan_exactly(values, start, end, output)


@triton.jit(do_not_specialize=["first", "last"])
def scan_tensors(table, results, first, last, BLOCK: tl.constexpr):
    """Each program scans its share of one tensor, and adds to that tensor's min, max, sum, squares and counts."""
    program = tl.program_id(0)
    while last - first > 1:
        middle = (first + last) // 2
        if tl.load(table + middle * TABLE_COLUMNS + _FIRST_PROGRAM) <= program:
            first = middle
        else:
            last = middle
    row = table + first * TABLE_COLUMNS
    address, dtype, share = tl.load(row + _POINTER), tl.load(row + _DTYPE), tl.load(row + _SHARE)
    start = (program - tl.load(row + _FIRST_PROGRAM)) * share
    end = tl.minimum(start + share, tl.load(row + _COUNT))
    output = results + first * 8
    aligned = address % 16 == 0
    if dtype == 0:
        _scan(address.to(tl.pointer_type(tl.float32)), aligned, start, end, output, BLOCK)
    elif dtype == 1:
        _scan(address.to(tl.pointer_type(tl.bfloat16)), aligned, start, end, output, BLOCK)
    else:
        _scan(address.to(tl.pointer_type(tl.float16)), aligned, start, end, output, BLOCK)
