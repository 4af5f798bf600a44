# mypy: ignore-errors
"""`rig.sparse.scan` as one Triton kernel, for any number of jobs. `rig.sparse.gpu_jobs` prepares them.

Nothing is known of a job at compile time, so there is one binary for all shapes and dtypes. It assumes no alignment
beyond a value's own. A job is divided into units: one segment of `reach` adjacent rows. Each of its programs takes
every `programs`-th unit, and stores its own totals. No float is added atomically, so equal values give equal sketches.

The source is Triton's language, which has no Python types.
"""

import triton
import triton.language as tl

from rig.sparse import reads, scan, sketches
from rig.sparse.gpu_jobs import ARGUMENTS, CANDIDATES, TOTALS

_ODD = tl.constexpr(scan.ODD)
_SEGMENT_KEY = tl.constexpr(scan.SEGMENT_KEY)
_SEGMENT = tl.constexpr(reads.SEGMENT)
_SKETCH = tl.constexpr(reads.SKETCH)
_BITS = tl.constexpr(sketches.BITS)
_ENTRIES = tl.constexpr(1 << sketches.BITS)  # of a table of weights
_CANDIDATES = tl.constexpr(CANDIDATES)
_TOTALS = tl.constexpr(TOTALS)
_FIELDS = tl.constexpr(len(ARGUMENTS))


@triton.jit
def _mix(value):
    odd = tl.full((), _ODD, tl.uint64)
    value = (value ^ (value >> 32)) * odd
    value = (value ^ (value >> 32)) * odd
    return value ^ (value >> 32)


@triton.jit
def _ids(listed, first, places, wanted):
    """The numbers at these places of a list, or without one, the places counted from `first`."""
    ids = first + places
    if listed != 0:
        ids = tl.load(listed.to(tl.pointer_type(tl.int64)) + places, mask=wanted, other=0)
    return ids


@triton.jit
def _load(values, size, offsets, wanted):
    """The values' bits. Those that are not wanted are 0, and their memory is not touched."""
    if size == 4:
        bits = tl.load(values.to(tl.pointer_type(tl.uint32)) + offsets, mask=wanted, other=0).to(tl.uint64)
    elif size == 2:
        bits = tl.load(values.to(tl.pointer_type(tl.uint16)) + offsets, mask=wanted, other=0).to(tl.uint64)
    elif size == 8:
        bits = tl.load(values.to(tl.pointer_type(tl.uint64)) + offsets, mask=wanted, other=0)
    else:
        bits = tl.load(values.to(tl.pointer_type(tl.uint8)) + offsets, mask=wanted, other=0).to(tl.uint64)
    return bits


@triton.jit
def _hash(values, size, starts, live, length, multipliers, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Of one segment of some rows: each row's sum of words times multipliers, and the bits of its largest magnitude."""
    terms = tl.zeros((ROWS, COLUMNS), tl.uint64)
    peaks = tl.zeros((ROWS, COLUMNS), tl.uint64)
    magnitude = tl.full((), 0x7FFFFFFFFFFFFFFF, tl.uint64) >> (64 - 8 * size).to(tl.uint64)
    words = 1 + size // 8
    left = tl.full((), 0, tl.int64)
    while left < length:
        columns = left + tl.arange(0, COLUMNS)
        bits = _load(values, size, starts[:, None] + columns[None, :], live[:, None] & (columns < length)[None, :])
        low = tl.load(multipliers + columns * words).to(tl.uint32).to(tl.uint64)
        high = tl.load(multipliers + columns * words + 1).to(tl.uint32).to(tl.uint64)
        terms += bits.to(tl.uint32).to(tl.uint64) * low[None, :] + (bits >> 32) * high[None, :]
        peaks = tl.maximum(peaks, bits & magnitude)
        left += COLUMNS
    return tl.sum(terms, 1), tl.max(peaks.to(tl.int64), 1)


@triton.jit
def _weights(tables, ids, projection):
    """`sketches.index_weights`. The masks keep any id inside the two tables."""
    mask = _ENTRIES - 1
    rest = ids >> _BITS
    low = tl.load(tables + 4 * (ids & mask) + projection)
    return low * tl.load(tables + 4 * (((rest ^ (rest >> _BITS)) & mask) + _ENTRIES) + projection)


@triton.jit
def _as_float(bits, size, bfloat, FLOAT: tl.constexpr):
    if FLOAT.is_fp64():
        floats = bits.to(tl.float64, bitcast=True)
    else:
        floats = bits.to(tl.uint32).to(tl.float32, bitcast=True)
        if bfloat != 0:
            floats = (bits << 16).to(tl.uint32).to(tl.float32, bitcast=True)
        elif size == 2:
            floats = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return floats


@triton.jit
def _sketch(
    values, size, bfloat, starts, live, length, ids, listed, first, tables,
    FLOAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Of one segment of some rows: the four projections and the sum of squares, in their places among the totals."""
    by_column = tables + _ENTRIES * 8
    sum0 = tl.zeros((ROWS, COLUMNS), FLOAT)
    sum1, sum2, sum3, squares = sum0, sum0, sum0, sum0
    left = tl.full((), 0, tl.int64)
    while left < length:
        columns = left + tl.arange(0, COLUMNS)
        inside = columns < length
        bits = _load(values, size, starts[:, None] + columns[None, :], live[:, None] & inside[None, :])
        floats = _as_float(bits, size, bfloat, FLOAT)
        column_ids = _ids(listed, first, columns, inside)
        sum0 += floats * _weights(by_column, column_ids, 0).to(FLOAT)[None, :]
        sum1 += floats * _weights(by_column, column_ids, 1).to(FLOAT)[None, :]
        sum2 += floats * _weights(by_column, column_ids, 2).to(FLOAT)[None, :]
        sum3 += floats * _weights(by_column, column_ids, 3).to(FLOAT)[None, :]
        squares += floats * floats
        left += COLUMNS
    place = tl.arange(0, _TOTALS)
    sums = _put(place, 3, tl.sum(sum0, 1) * _weights(tables, ids, 0).to(FLOAT))
    sums += _put(place, 4, tl.sum(sum1, 1) * _weights(tables, ids, 1).to(FLOAT))
    sums += _put(place, 5, tl.sum(sum2, 1) * _weights(tables, ids, 2).to(FLOAT))
    sums += _put(place, 6, tl.sum(sum3, 1) * _weights(tables, ids, 3).to(FLOAT))
    return sums + _put(place, 7, tl.sum(squares, 1))


@triton.jit
def _put(place, at, by_row):
    return tl.where(place == at, tl.sum(by_row, 0).to(tl.float64), tl.zeros((_TOTALS,), tl.float64))


@triton.jit(
    do_not_specialize=["jobs", *ARGUMENTS],
    do_not_specialize_on_alignment=["totals", "table", "multipliers", "tables"],
)
def kernel(
    totals, table, multipliers, tables, jobs: tl.int64,
    values: tl.int64, size: tl.int64, bfloat: tl.int64, wants: tl.int64, count: tl.int64, width: tl.int64,
    stride: tl.int64, seed: tl.int64, row_key: tl.int64, share: tl.int64, first: tl.int64, ids: tl.int64,
    gather: tl.int64, limit: tl.int64, ascending: tl.int64, first_column: tl.int64, columns: tl.int64,
    digests: tl.int64, reach: tl.int64, programs: tl.int64, first_program: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A single job comes as the arguments. Of several, `table` holds the fields, and then each program's job."""
    # The interpreter ignores the annotations, and would compute small arguments in 32 bits.
    values, size, bfloat, wants = values.to(tl.int64), size.to(tl.int64), bfloat.to(tl.int64), wants.to(tl.int64)
    count, width, stride, seed = count.to(tl.int64), width.to(tl.int64), stride.to(tl.int64), seed.to(tl.int64)
    first, ids, limit, columns = first.to(tl.int64), ids.to(tl.int64), limit.to(tl.int64), columns.to(tl.int64)
    digests, program = digests.to(tl.int64), tl.program_id(0).to(tl.int64)
    if jobs > 1:
        job = table + _FIELDS * tl.load(table + _FIELDS * jobs + program)
        values, size, bfloat, wants = tl.load(job), tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
        count, width, stride, seed = tl.load(job + 4), tl.load(job + 5), tl.load(job + 6), tl.load(job + 7)
        row_key, share, first, ids = tl.load(job + 8), tl.load(job + 9), tl.load(job + 10), tl.load(job + 11)
        gather, limit, ascending = tl.load(job + 12), tl.load(job + 13), tl.load(job + 14)
        first_column, columns, digests = tl.load(job + 15), tl.load(job + 16), tl.load(job + 17)
        reach, programs, first_program = tl.load(job + 18), tl.load(job + 19), tl.load(job + 20)

    hashes = tl.zeros((ROWS,), tl.uint64)
    peaks = tl.zeros((ROWS,), tl.int64)
    invalid = tl.zeros((_CANDIDATES,), tl.int32)
    sums = tl.zeros((_TOTALS,), tl.float64)
    segments = tl.maximum((width + _SEGMENT - 1) // _SEGMENT, 1)
    unit = program - first_program
    while unit // segments * reach < count:
        top, segment = unit // segments * reach, unit % segments
        bottom, left = tl.minimum(top + reach, count), segment * _SEGMENT
        length = tl.minimum(width - left, _SEGMENT)

        # Every id is checked, whether or not its row is in the share.
        candidates = top + tl.arange(0, _CANDIDATES)
        chosen = candidates < bottom
        own = _ids(ids, first, candidates, chosen)
        invalid |= (chosen & ((own < 0) | (own >= limit))).to(tl.int32)
        if ascending != 0:
            later = chosen & (candidates > 0)
            invalid |= (later & (own <= _ids(ids, first, candidates - 1, later))).to(tl.int32)
        if share >= 0:
            chosen &= ((own.to(tl.uint64) * tl.full((), _ODD, tl.uint64)) >> 60).to(tl.int64) == share
        running = tl.cumsum(chosen.to(tl.int32), 0)

        # The share's rows are packed into full tiles, so that a share costs a share of the time.
        done, total = tl.full((), 0, tl.int32), tl.max(running, 0)
        while done < total:
            order = done + tl.arange(0, ROWS)
            places = order
            if share >= 0:
                places = tl.sum((running[:, None] <= order[None, :]).to(tl.int32), 0)
            rows = top + places
            present = (order < total) & (rows < bottom)
            row_ids = _ids(ids, first, rows, present)
            live = present & (row_ids >= 0) & (row_ids < limit)  # of the very numbers that the addresses come from
            starts = rows * stride + left
            if gather != 0:
                starts = row_ids * stride + left

            if wants != _SKETCH:
                terms, largest = _hash(values, size, starts, live, length, multipliers, ROWS, COLUMNS)
                key = seed.to(tl.uint64) + segment.to(tl.uint64) * tl.full((), _SEGMENT_KEY, tl.uint64)
                mixed = _mix(terms + row_ids.to(tl.uint64) * row_key.to(tl.uint64) + key)
                hashes += mixed * live.to(tl.uint64)
                peaks = tl.maximum(peaks, largest)
                if digests != 0:
                    at = digests.to(tl.pointer_type(tl.int64)) + rows
                    if (segments == 1) & (share < 0):
                        tl.store(at, mixed.to(tl.int64), mask=live)
                    else:  # they have been zeroed
                        tl.atomic_add(at, mixed.to(tl.int64), mask=live)
            else:
                listed, start = tl.where(columns != 0, columns + 8 * left, columns), first_column + left
                if size == 8:
                    sums += _sketch(
                        values, size, bfloat, starts, live, length, row_ids, listed, start, tables,
                        tl.float64, ROWS, COLUMNS,
                    )  # fmt: skip
                else:
                    sums += _sketch(
                        values, size, bfloat, starts, live, length, row_ids, listed, start, tables,
                        tl.float32, ROWS, COLUMNS,
                    )  # fmt: skip
            done += ROWS
        unit += programs

    place = tl.arange(0, _TOTALS)
    words = tl.where(place == 0, tl.sum(hashes.to(tl.int64), 0), sums.to(tl.int64, bitcast=True))
    words = tl.where(place == 1, tl.max(peaks, 0), words)
    words = tl.where(place == 2, tl.max(invalid, 0).to(tl.int64), words)
    tl.store(totals + _TOTALS * program + place, words)
