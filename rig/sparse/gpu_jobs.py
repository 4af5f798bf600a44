"""The host's side of the Triton kernel: from spans to its jobs, and from its totals to numbers. It needs no Triton.

The kernel gets bare addresses, and one that is wrong would end the user's training. So a span becomes a job only if
all that the kernel may touch lies inside its tensors' memory.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rig.sparse.host import Array
from rig.sparse.reads import HASH, SEGMENT, SKETCH, Span
from rig.sparse.scan import ODD, SEGMENT_KEY, Totals

TOTALS = 8  # words from each program: the hash, the peak's bits, whether an id is invalid, and five float64 sums
ROWS, COLUMNS = 32, 32  # of a tile
CANDIDATES = 512  # the most rows of a unit
_SHARED_REACH = 480  # so many consecutive ids have at most `ROWS` in any share
_UNIT = 1 << 15  # values, roughly
_MOST_PROGRAMS = 512  # for one job


class Job(NamedTuple):
    """A span as the kernel's arguments. An address is 0 for `None`."""

    values: int
    size: int  # bytes of a value
    bfloat: int
    wants: int
    count: int  # type: ignore[assignment]
    width: int
    stride: int
    seed: int
    row_key: int  # what an id is multiplied by, in the hash
    share: int  # or -1
    first: int
    ids: int
    gather: int
    limit: int
    ascending: int
    first_column: int
    columns: int
    digests: int
    reach: int  # rows of a unit
    programs: int
    first_program: int


class Scanned(NamedTuple):
    """What the programs of one job found."""

    hashed: int
    peak_bits: int
    invalid: int
    sums: list[float]

    def peak(self, dtype: torch.dtype) -> float:
        code, shift = _FORMATS[dtype]
        return float(struct.unpack_from(code, (self.peak_bits << shift).to_bytes(8, "little"))[0])


_FORMATS = {torch.float64: ("<d", 0), torch.float32: ("<f", 0), torch.bfloat16: ("<f", 16), torch.float16: ("<e", 0)}


def can_read(span: Span) -> bool:
    values, rows = span.values, span.limit if span.gather else span.count
    device, size = values.device, values.element_size()
    length = (rows - 1) * span.stride + span.width if rows and span.width else 0
    if size not in (1, 2, 4, 8) or min(span.offset, span.stride, span.count, span.width, span.first) < 0:
        return False
    if (span.gather and span.ids is None) or (span.digests is not None and span.ids is not None):
        return False
    for listed, needed in ((span.ids, span.count), (span.columns, span.width), (span.digests, span.count)):
        if listed is not None and not (
            listed.dtype is torch.int64
            and listed.device == device
            and listed.is_contiguous()
            and listed.numel() >= needed
            and _holds(listed, needed)
        ):
            return False
    return _holds(values, length and span.offset + length)


def jobs_of(span: Span, first_program: int) -> list[Job]:
    """`can_read` must hold. The jobs depend on nothing but the span, so neither does the rounding of a sketch."""
    if span.digests is not None and (span.share is not None or not 0 < span.width <= SEGMENT):
        span.digests.zero_()
    width = span.width if span.wants else 0
    if not span.count or not (width or span.ids is not None):
        return []
    size = span.values.element_size()
    address = span.values.data_ptr() + span.offset * size
    alone = span.count == 1 and span.ids is None and span.digests is None and span.share is None
    if not alone or span.wants == SKETCH or width <= SEGMENT:
        return [_job(span, address, span.count, width, span.stride, span.seed, ODD, span.first, first_program)]
    # One long row would leave the other rows of every tile empty, so its segments are read as rows.
    (whole, rest), seed = divmod(width, SEGMENT), span.seed + span.first * ODD
    jobs = [_job(span, address, whole, SEGMENT, SEGMENT, seed, SEGMENT_KEY, 0, first_program)]
    if rest:
        address, first_program = address + whole * SEGMENT * size, first_program + jobs[0].programs
        jobs.append(_job(span, address, 1, rest, 0, seed, SEGMENT_KEY, whole, first_program))
    return jobs


def is_hashed(span: Span) -> bool:
    """Otherwise the hash that the kernel returns means nothing."""
    return bool(span.wants & HASH and span.width)


def table_of(jobs: Sequence[Job]) -> Array:
    """The jobs' fields, and then the job of each program."""
    fields = np.array(jobs, np.int64)
    return np.concatenate([fields.ravel(), np.repeat(np.arange(len(jobs)), fields[:, Job._fields.index("programs")])])


def as_words(totals: Totals, device: torch.device) -> Tensor:
    """What the torch version found, as if from one program that read float64."""
    words = torch.zeros(TOTALS, dtype=torch.int64, device=device)
    floats, peak = words.view(torch.float64), None if totals.peak is None else totals.peak.abs()
    found = ((words[0], totals.hashed), (floats[1], peak), (words[2], totals.invalid), (floats[3:], totals.sums))
    for place, value in found:
        if value is not None:
            place.copy_(value)
    return words


def scanned(words: Array, first_programs: Sequence[int]) -> list[Scanned]:
    """For each job of a launch. Magnitudes are in the order of their bits, and NaN is the largest."""
    words = words.reshape(-1, TOTALS)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(words[:, 3:].view(np.float64), first_programs)
    hashes, largest = np.add.reduceat(words[:, 0], first_programs), np.maximum.reduceat(words[:, 1:3], first_programs)
    return list(map(Scanned, hashes.tolist(), largest[:, 0].tolist(), largest[:, 1].tolist(), sums.tolist()))


def _job(
    span: Span, address: int, count: int, width: int, stride: int, seed: int, key: int, first: int, first_program: int
) -> Job:
    length = min(max(width, 1), SEGMENT)
    reach = min(CANDIDATES, _UNIT // length // ROWS * ROWS) if span.share is None else _SHARED_REACH
    units = -(-count // reach) * max(1, -(-width // SEGMENT))
    return Job(
        address,
        span.values.element_size(),
        int(span.values.dtype is torch.bfloat16),
        span.wants,
        count,
        width,
        stride,
        _signed(seed),
        _signed(key),
        -1 if span.share is None else span.share,
        first,
        0 if span.ids is None else span.ids.data_ptr(),
        int(span.gather),
        2**63 - 1 if span.ids is None else span.limit,
        int(span.ascending and span.ids is not None),
        span.first_column,
        0 if span.columns is None else span.columns.data_ptr(),
        0 if span.digests is None else span.digests.data_ptr(),
        reach,
        min(units, _MOST_PROGRAMS),
        first_program,
    )


def _holds(tensor: Tensor, length: int) -> bool:
    """Whether so many values follow its address. FSDP frees the memory of tensors that keep their shape."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_neg():
        return False
    if not length:
        return True
    address, size, storage = tensor.data_ptr(), tensor.element_size(), tensor.untyped_storage()
    start = storage.data_ptr()
    return 0 < start <= address and address % size == 0 and address + length * size <= start + storage.nbytes()


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
