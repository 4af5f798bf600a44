"""The host's side of the Triton kernel: from spans to its jobs, and from its totals to numbers. It needs no Triton.

The kernel gets bare addresses, and one that is wrong would end the user's training. So a span becomes a job only if
all that the kernel may touch lies inside its tensors' memory.
"""

import math
import struct
from collections.abc import Sequence
from operator import add, itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from rig.sparse import plans
from rig.sparse.host import Array
from rig.sparse.plans import Piece
from rig.sparse.reads import HASH, PEAK, SEGMENT, SKETCH, Kind, Reading, Span, reading
from rig.sparse.scan import ODD, SEGMENT_KEY, Totals

TOTALS = 8  # words from each program: the hash, the peak's bits, whether an id is invalid, and five float64 sums
ROWS, COLUMNS = 32, 32  # of a tile
CANDIDATES = 512  # the most rows of a unit
_SHARED_REACH = 480  # so many consecutive ids have at most `ROWS` in any share
_UNIT = 1 << 15  # values, roughly
_MOST_PROGRAMS = 512  # for one job

ARGUMENTS = (
    *("values", "size", "bfloat", "wants", "count", "width", "stride", "seed", "row_key", "share", "first", "ids"),
    *("gather", "limit", "ascending", "first_column", "columns", "digests", "reach", "programs", "first_program"),
)
"""A job as the kernel takes it. `row_key` is what an id is multiplied by in the hash, and `reach` a unit's rows."""

# Only the host reads the last three: what the span adds to the hash by itself, and the formats of its peak and sketch.
_BODY = (*(each for each in ARGUMENTS if each not in plans.HEAD), "added", "peak_format", "exact")
_AT = {name: place for place, name in enumerate((*plans.HEAD, *_BODY))}
_ARGUMENTS = np.array([_AT[name] for name in ARGUMENTS])
_FOR_TOTALS = np.array([_AT[name] for name in ("total", "wants", "width", "added", "peak_format", "exact")])
_FORMATS = {torch.float64: ("<d", 0), torch.float32: ("<f", 0), torch.bfloat16: ("<f", 16), torch.float16: ("<e", 0)}
_PEAKS = [(struct.Struct(code).unpack_from, shift) for code, shift in _FORMATS.values()]
_PEAK_FORMATS = {dtype: number for number, dtype in enumerate(_FORMATS)}
_pack_body, _in_order = struct.Struct(f"{len(_BODY)}q").pack, itemgetter(*_BODY)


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


def must_be_zeroed(span: Span) -> bool:
    """Whether the kernel adds to the span's digests, or leaves some of them out."""
    return span.digests is not None and (span.share is not None or not 0 < span.width <= SEGMENT)


def pieces(span: Span) -> list[Piece]:
    """`can_read` must hold. They depend on nothing but the span, so neither does the rounding of a sketch."""
    width, size = span.width if span.wants else 0, span.values.element_size()
    offset, alone = span.offset * size, span.ids is None and span.digests is None and span.share is None
    if span.count != 1 or not alone or span.wants == SKETCH or width <= SEGMENT:
        count = span.count if width or span.ids is not None else 0
        return [Piece(offset, count, span.first, _body(span, width, span.stride, span.seed, ODD, span.seed))]
    # One long row would leave the other rows of every tile empty, so its segments are read as rows.
    (whole, rest), seed = divmod(width, SEGMENT), span.seed + span.first * ODD
    found = [Piece(offset, whole, 0, _body(span, SEGMENT, SEGMENT, seed, SEGMENT_KEY, span.seed))]
    if rest:
        found.append(Piece(offset + whole * SEGMENT * size, 1, whole, _body(span, rest, 0, seed, SEGMENT_KEY, 0)))
    return found


def record_of_words(span: Span, total: int) -> bytes:
    """A job that is never launched. It tells `readings` what to take from `as_words`."""
    body = _body(span, span.width, 0, 0, 0, span.seed, torch.float64)
    return struct.pack("6q", 0, total, 0, 0, 0, 0) + body


def jobs_of(records: Sequence[bytes], most_programs: int | None = None) -> Array:
    """A row for each record, with its number of programs. Even a job without rows has one, which finds nothing."""
    jobs = np.frombuffer(bytearray().join(records), np.int64).reshape(-1, len(_AT))
    count, width, reach = jobs[:, _AT["count"]], jobs[:, _AT["width"]], jobs[:, _AT["reach"]]
    units = ((count - 1) // reach + 1) * np.maximum((width - 1) // SEGMENT + 1, 1)
    programs = jobs[:, _AT["programs"]] = np.minimum(np.maximum(units, 1), most_programs or _MOST_PROGRAMS)
    jobs[1:, _AT["first_program"]] = programs[:-1].cumsum()
    return jobs


def arguments_of(jobs: Array) -> tuple[list[int], int]:
    """Those of the first job, and the number of all programs."""
    return jobs[0, _ARGUMENTS].tolist(), int(jobs[-1, _AT["first_program"]] + jobs[-1, _AT["programs"]])


def table_of(jobs: Array) -> Array:
    """The jobs' arguments, and then the job of each program."""
    return np.concatenate([jobs[:, _ARGUMENTS].ravel(), np.arange(len(jobs)).repeat(jobs[:, _AT["programs"]])])


def as_words(totals: Totals, device: torch.device) -> Tensor:
    """What the torch version found, as if from one program that read float64. A peak of 0 or NaN may have a sign."""
    words = torch.zeros(TOTALS, dtype=torch.int64, device=device)
    floats = words.view(torch.float64)
    found = ((words[0], totals.hashed), (floats[1], totals.peak), (words[2], totals.invalid), (floats[3:], totals.sums))
    for place, value in found:
        if value is not None:
            place.copy_(value)
    return words


def readings(kinds: Sequence[Kind], launches: Sequence[tuple[Array, Array]]) -> list[Reading]:
    """From each launch's jobs and its programs' totals. Magnitudes are in the order of their bits, with NaN last."""
    hashes, peaks, invalid, exact = ([zero] * len(kinds) for zero in (0, 0.0, False, False))
    sums: list[Sequence[float]] = [(0.0,) * 5] * len(kinds)
    for jobs, words in launches:
        words, firsts = words.reshape(-1, TOTALS), jobs[:, _AT["first_program"]]
        if len(words) > len(jobs):
            words = _by_job(words, firsts)
        found = zip(*jobs[:, _FOR_TOTALS].T.tolist(), *words[:, :3].view(np.uint64).T.tolist(), strict=True)
        floats = words[:, 3:].view(np.float64)
        for job, (total, wants, width, added, peak_format, is_exact, hashed, bits, wrong) in enumerate(found):
            hashes[total] += added + hashed if wants & HASH and width else added
            invalid[total] |= wrong
            if wants & PEAK:
                unpack, shift = _PEAKS[peak_format]
                [peak] = unpack((bits << shift).to_bytes(8, "little"))
                peaks[total] = max(peaks[total], peak if math.isfinite(peak) else math.inf)
            elif wants & SKETCH:
                sums[total], exact[total] = list(map(add, sums[total], floats[job].tolist())), is_exact
    return list(map(reading, kinds, exact, hashes, peaks, invalid, sums))


def _by_job(words: Array, firsts: Array) -> Array:
    totals = np.maximum.reduceat(words, firsts)
    totals[:, 0] = np.add.reduceat(words[:, 0], firsts)
    with np.errstate(all="ignore"):
        totals[:, 3:] = np.add.reduceat(words[:, 3:].view(np.float64), firsts).view(np.int64)
    return totals


def _body(
    span: Span, width: int, stride: int, seed: int, key: int, added: int, peak: torch.dtype | None = None
) -> bytes:
    length, dtype = min(max(width, 1), SEGMENT), span.values.dtype
    fields = {
        "size": span.values.element_size(),
        "bfloat": dtype is torch.bfloat16,
        "wants": span.wants,
        "width": width,
        "stride": stride,
        "seed": _signed(seed),
        "row_key": _signed(key),
        "share": -1 if span.share is None else span.share,
        "gather": span.gather,
        "limit": 2**63 - 1 if span.ids is None else span.limit,
        "ascending": span.ascending and span.ids is not None,
        "first_column": span.first_column,
        "columns": 0 if span.columns is None else span.columns.data_ptr(),
        "reach": min(CANDIDATES, _UNIT // length // ROWS * ROWS) if span.share is None else _SHARED_REACH,
        "programs": 0,
        "first_program": 0,
        "added": _signed(added),
        "peak_format": _PEAK_FORMATS.get(peak or dtype, 0),
        "exact": dtype is torch.float64,
    }
    return _pack_body(*_in_order(fields))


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
