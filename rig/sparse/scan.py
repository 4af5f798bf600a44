"""The definition of what a kernel computes for a span, in torch operations that never wait for a device.

It is the kernels' oracle in tests, and it does their work where none can run.

The hash is a sum modulo 2**64, so rows can be read in any order. Each row is cut into segments of `SEGMENT` values:

    hash = sum over segments of mix(seed + id * ODD + segment * SEGMENT_KEY + sum over words of word * multiplier)

A word is a value's bits as an unsigned number, and a value of 64 bits is two words, the low one first. The multipliers
are distinct numbers below 2**32, and `mix` is a bijection. So a change to any one word changes the hash for certain,
as does a swap or a flip of the signs of two words in a segment. Other changes are missed about once in 2**32 times
within a segment, and once in 2**64 across segments.
"""

from collections.abc import Iterator
from functools import cache

import torch
from msgspec import Struct
from torch import Tensor

from rig.sparse import sketches
from rig.sparse.reads import HASH, PEAK, SEGMENT, SKETCH, Read, Reading, Span, is_exact, reading, spans

ODD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio
SEGMENT_KEY = 0xC2B2AE3D27D4EB4F
_CHUNK, _CPU_CHUNK = 1 << 22, 1 << 16  # values at a time
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Totals(Struct):
    """Of one span, on its device. Each is `None` unless it was asked for."""

    hashed: Tensor | None = None  # int64, without the seed
    peak: Tensor | None = None  # not finite if any value is not
    sums: Tensor | None = None  # the projections, then the sum of the squares
    invalid: Tensor | None = None


def measure(read: Read) -> Reading:
    hashed, peaks, invalid, sums = 0, [0.0], False, [0.0] * (sketches.PROJECTIONS + 1)
    for span in spans(read):
        totals = scan(span)
        hashed += span.seed + (0 if totals.hashed is None else int(totals.hashed))
        invalid |= totals.invalid is not None and bool(totals.invalid)
        if totals.peak is not None:
            peaks.append(float(totals.peak.nan_to_num(torch.inf, torch.inf)))
        if totals.sums is not None:
            sums = [ours + theirs for ours, theirs in zip(sums, totals.sums.tolist(), strict=True)]
    return reading(read.kind, is_exact(read), hashed, max(peaks), invalid, sums)


def scan(span: Span) -> Totals:
    totals = Totals()
    if span.digests is not None:
        span.digests.zero_()
    if span.ids is not None:
        ids = span.ids.view(-1)[: span.count]
        totals.invalid = ((ids < 0) | (ids >= span.limit)).any()
        if span.ascending:
            totals.invalid |= (ids[1:] <= ids[:-1]).any()
    for values, ids, live, left in _blocks(span):
        if span.wants & HASH:
            digests = _digests(values, ids, span.seed, left // SEGMENT)
            digests = digests if live is None else digests * live
            totals.hashed = digests.sum() if totals.hashed is None else totals.hashed + digests.sum()
            if span.digests is not None:
                span.digests.index_add_(0, ids - span.first, digests)
        if live is not None and span.wants != HASH:
            values = values.where(live[:, None], 0)
        if span.wants & PEAK:
            low, high = torch.aminmax(values)
            peak = torch.maximum(-low, high)
            totals.peak = peak if totals.peak is None else torch.maximum(totals.peak, peak)
        if span.wants & SKETCH:
            right, start = left + values.shape[1], span.first_column
            columns = span.columns[left:right] if span.columns is not None else None
            columns = torch.arange(start + left, start + right, device=ids.device) if columns is None else columns
            sums = sketches.sums(values, ids, columns)
            totals.sums = sums if totals.sums is None else totals.sums + sums
    return totals


def share_of(ids: Tensor) -> Tensor:
    """The top four bits of `id * ODD`. Consecutive ids are spread evenly over the shares."""
    return (ids * _signed(ODD) >> 60) & 15


@cache
def multipliers(device: torch.device) -> Tensor:
    """One for each word of a segment, as int64."""
    return (mix(torch.arange(1, 2 * SEGMENT + 1, device=device)) >> 32) & 0xFFFFFFFF | 1


def mix(values: Tensor) -> Tensor:
    """torch shifts in the sign, so the mask makes each shift a logical one."""
    for _ in range(2):
        values = (values ^ ((values >> 32) & 0xFFFFFFFF)) * _signed(ODD)
    return values ^ ((values >> 32) & 0xFFFFFFFF)


def _blocks(span: Span) -> Iterator[tuple[Tensor, Tensor, Tensor | None, int]]:
    """Values, their rows' ids, which of those rows count, and their first column."""
    if not (span.wants and span.count and span.width and span.limit):
        return
    matrix = span.matrix()
    size = _CPU_CHUNK if matrix.is_cpu else _CHUNK
    height = max(1, size // span.width)
    for top in range(0, span.count, height):
        bottom = min(top + height, span.count)
        if span.ids is None:
            ids = torch.arange(span.first + top, span.first + bottom, device=matrix.device)
        else:
            ids = span.ids.view(-1)[top:bottom]
        live = None if span.share is None else share_of(ids) == span.share
        if span.ids is not None:
            valid = (ids >= 0) & (ids < span.limit)
            live = valid if live is None else live & valid
        rows = matrix.index_select(0, ids.clamp(0, span.limit - 1)) if span.gather else matrix[top:bottom]
        for left in range(0, span.width, size):
            yield rows[:, left : left + size], ids, live, left


def _digests(values: Tensor, ids: Tensor, seed: int, first_segment: int) -> Tensor:
    """For each row, the sum over its segments."""
    size, (count, width) = values.element_size(), values.shape
    bits, factors = values.view(_BITS[size]).long(), multipliers(values.device)
    if width > SEGMENT:
        bits = torch.nn.functional.pad(bits, (0, -width % SEGMENT))
    bits = bits.reshape(count, -1, length := min(width, SEGMENT))
    if size == 8:
        terms = (bits & 0xFFFFFFFF) * factors[0::2][:length] + ((bits >> 32) & 0xFFFFFFFF) * factors[1::2][:length]
    else:
        terms = (bits & (1 << 8 * size) - 1) * factors[:length]
    segments = torch.arange(first_segment, first_segment + bits.shape[1], device=values.device)
    keys = ids[:, None] * _signed(ODD) + segments * _signed(SEGMENT_KEY) + _signed(seed)
    return mix(terms.sum(2) + keys).sum(1)


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number
