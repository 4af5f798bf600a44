"""What the hooks ask of tensors, and the spans of rows into which every kernel divides such a request."""

import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, Literal

import torch
import xxhash
from msgspec import Struct, structs
from torch import Tensor

from rig.sparse.boxes import Box
from rig.sparse.layouts import parts, require_memory

SEGMENT = 1024  # values of a row that are multiplied and summed before mixing
SHARES = 16
HASH, PEAK, SKETCH = 1, 2, 4
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)  # kernels take peaks and sketches of these

Kind = Literal["fingerprint", "peak", "finite", "summary", "checked", "sketch", "invalid"]
Reading = Any
"""By kind: 16 hex digits; the largest magnitude, or `None` if it is not finite; a `bool`; the first and the second as
a pair; the first and the third; the projections and the norm; and whether the ids of a COO tensor that is sparse in its
rows alone are invalid."""

WANTS: dict[Kind, int] = {
    "fingerprint": HASH,
    "peak": PEAK,
    "finite": PEAK,
    "summary": HASH | PEAK,
    "checked": HASH | PEAK,
    "sketch": SKETCH,
    "invalid": 0,
}
_NO_LIMIT, _LOW_64 = 2**63 - 1, 2**64 - 1
_FLOAT32 = struct.Struct("f")
_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


class Read(Struct, gc=False):
    """A request for one reading, which covers all of its tensors."""

    kind: Kind
    tensors: Sequence[Tensor]
    # Where `Meter.fill` stores the reading: in a record's field, or at the end of a dict's entry. A pair takes two.
    record: Any = None
    field: str | tuple[str, str] = ""
    box: Box | None = None  # for the sketch of a shard
    # With either of these, only the window and then the rows that `ids` lists are read, of dense tensors.
    window: slice | None = None
    ids: Tensor | None = None  # any that the tensor lacks are left out
    share: int | None = None  # outside the window, only the rows for which `scan.share_of` gives this are read
    digests: Tensor | None = None  # int64: it gets the hash of each row of a matrix, or of its window
    spread: int | None = None  # in place of all the above: only so many evenly spaced values of dense tensors are read


class Span(Struct, gc=False):
    """A matrix whose row `i` has `width` adjacent values, from `offset + i * stride` values after `values[0]`.

    Each of `count` rows is read. Without `ids`, they have the ids `first`, `first + 1` and so on. With them, the
    n-th is row `ids[n]` of the matrix if `gather` is set, and otherwise row `n`.
    """

    values: Tensor  # dense and real
    wants: int
    count: int
    width: int
    stride: int
    seed: int = 0  # unsigned
    share: int | None = None
    offset: int = 0
    first: int = 0
    ids: Tensor | None = None  # contiguous int64, on the device of `values`
    gather: bool = False
    limit: int = _NO_LIMIT  # an id outside `range(limit)` is invalid, and its row is not read
    ascending: bool = False  # an id that does not exceed the one before is invalid too
    first_column: int = 0  # for a sketch: the columns' ids count up from this, unless they are listed
    columns: Tensor | None = None
    digests: Tensor | None = None  # never with `ids`. A row outside the share gets 0

    def matrix(self) -> Tensor:
        shape = (self.limit if self.gather else self.count, self.width)
        return self.values.detach().as_strided(shape, (self.stride, 1), self.values.storage_offset() + self.offset)


def spans(read: Read) -> list[Span]:
    """No value is copied, unless a row's values are not adjacent or a kernel cannot read their dtype."""
    found: list[Span] = []
    wants = WANTS[read.kind]
    for position, tensor in enumerate(read.tensors):
        require_memory(tensor)
        if wants == SKETCH:
            found += _to_sketch(tensor, read.box, read.share)
        else:
            found += _to_hash(tensor, read, wants, position)
    return found if not wants & (PEAK | SKETCH) else [each for span in found for each in _with_floats(span, read.kind)]


def is_exact(read: Read) -> bool:
    """Whether its sketch keeps the precision of float64."""
    return any(_is_wide(each.dtype) for each in read.tensors)


def reading(kind: Kind, exact: bool, hashed: int, peak: float, invalid: bool, sums: Sequence[float]) -> Reading:
    """From the totals over a read's spans: the sum of their seeds and hashes, and their projections and squares."""
    if kind == "sketch":
        return as_sketch([*sums[:-1], math.sqrt(sums[-1])], exact)
    if kind == "invalid":
        return bool(invalid)
    finite, digits = math.isfinite(peak), (hashed & _LOW_64).to_bytes(8).hex()
    if kind == "summary":
        return digits, peak if finite else None
    if kind == "checked":
        return digits, finite
    return digits if kind == "fingerprint" else finite if kind == "finite" else finite_or_none(peak)


def finite_or_none(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def as_sketch(numbers: Sequence[float], exact: bool = False) -> list[float | None]:
    """Unless it must be `exact`, a number within the range of float32 is rounded to that, as the journal stores it."""
    if not exact and sum(sizes := list(map(abs, numbers))) <= _LARGEST and min(sizes) >= _SMALLEST:
        return list(array("f", numbers))
    return [
        _FLOAT32.unpack(_FLOAT32.pack(each))[0]
        if not exact and _SMALLEST <= abs(each) <= _LARGEST
        else finite_or_none(each)
        for each in numbers
    ]


@lru_cache(maxsize=4096)
def seed_of(layout: torch.layout, dtype: torch.dtype, shape: torch.Size, position: int, part: int) -> int:
    """Through it, a hash depends on these and not only on the bits."""
    return xxhash.xxh3_64_intdigest(f"{layout} {dtype} {list(shape)} {position} {part}".encode())


def _to_hash(tensor: Tensor, read: Read, wants: int, position: int) -> Iterator[Span]:
    outline = tensor.layout, tensor.dtype, tensor.shape, position
    if tensor.is_sparse and tensor.sparse_dim() == 1:
        yield _entries(tensor, wants, seed_of(*outline, 0), read.share)
    elif tensor.layout is not torch.strided:
        *indices, values = parts(tensor)
        for part, each in enumerate(indices if wants & HASH else (), start=1):
            yield from _dense(each, HASH, seed_of(each.layout, each.dtype, each.shape, position, part), None)
        yield from _dense(values, wants, seed_of(*outline, 0), None)
    elif read.spread is not None:
        yield _spread(tensor, wants, seed_of(*outline, 2), read.spread)
    elif read.window is not None:
        yield _window(tensor, wants, seed_of(*outline, 0), read.window, read.digests)
    elif read.ids is None:
        yield from _dense(tensor, wants, seed_of(*outline, 0), read.share, read.digests)
    if read.ids is not None:
        yield _gathered(tensor, wants, seed_of(*outline, 1), read.share, read.ids)


def _dense(tensor: Tensor, wants: int, seed: int, share: int | None, digests: Tensor | None = None) -> Iterator[Span]:
    """A vector is one row. To read a share of it, it is cut into rows."""
    if tensor.dim() > 1:
        span = _rows(tensor, wants, seed, share)
        span.digests = digests
        yield span
        return
    values = _real(tensor).contiguous()
    length = values.numel()
    rows = 0 if share is None else length // SEGMENT
    if rows:
        yield Span(values, wants, rows, SEGMENT, SEGMENT, seed, share)
    yield Span(values, wants, 1, length - rows * SEGMENT, 0, seed, share, rows * SEGMENT, rows)


def _spread(tensor: Tensor, wants: int, seed: int, most: int) -> Span:
    values, reals = _real(tensor).contiguous(), 2 if tensor.is_complex() else 1
    step = -(-tensor.numel() // most) | 1  # an even step could keep to a few columns
    return Span(values, wants, -(-tensor.numel() // step), reals, step * reals, seed)


def _window(tensor: Tensor, wants: int, seed: int, window: slice, digests: Tensor | None) -> Span:
    start, stop, _ = window.indices(len(tensor))
    if tensor.dim() == 1:
        [span] = _dense(tensor.detach()[start:stop], wants, seed, None)
    elif tensor.is_contiguous() and _is_plain(tensor):
        span = _rows(tensor, wants, seed, None)
        span.count, span.offset, span.digests = max(0, stop - start), start * span.stride, digests
    else:
        span = _rows(tensor.detach()[start:stop], wants, seed, None)
        span.digests = digests
    span.first = start
    return span


def _gathered(tensor: Tensor, wants: int, seed: int, share: int | None, ids: Tensor) -> Span:
    require_memory(ids)
    ids, limit = ids.to(tensor.device, torch.int64).contiguous(), len(tensor)
    in_place = not limit or (_is_plain(tensor) and (tensor.is_contiguous() or tensor.detach()[0].is_contiguous()))
    span = _rows(tensor if in_place else tensor.detach().index_select(0, ids.clamp(0, limit - 1)), wants, seed, share)
    span.ids, span.count, span.gather, span.limit = ids, ids.numel(), in_place, limit
    return span


def _entries(tensor: Tensor, wants: int, seed: int, share: int | None) -> Span:
    """Of a COO tensor that is sparse in its rows alone."""
    ids, span = tensor._indices().contiguous(), _rows(tensor._values(), wants, seed, share)
    span.ids, span.limit, span.ascending = ids, tensor.shape[0], tensor.is_coalesced()
    span.count = min(span.count, ids.numel())
    return span


def _to_sketch(tensor: Tensor, box: Box | None, share: int | None) -> Iterator[Span]:
    """The rows and columns have the ids that `sketches.sketch` gives them."""
    if tensor.layout is not torch.strided and not (tensor.is_sparse and tensor.sparse_dim() == 1):
        raise ValueError("only a COO tensor that is sparse in its rows alone can be sketched")
    if box is not None and box.key and box.flat:
        for values, part in box.as_matrices(tensor.detach()) if tensor.numel() else ():
            yield from _to_sketch(values, part, share)
        return
    span = _entries(tensor, SKETCH, 0, share) if tensor.is_sparse else _rows(tensor, SKETCH, 0, share)
    if box is not None and box.key and span.count and span.width:
        _place(span, box, 2 if tensor.is_complex() else 1)
    yield span


def _place(span: Span, box: Box, reals: int) -> None:
    device = span.values.device
    if (span.count != box.sizes[0] and span.ids is None) or span.width != reals * math.prod(box.sizes[1:]):
        raise ValueError(f"a shard of {span.count} rows of {span.width} does not fit a box of {list(box.sizes)}")
    if span.ids is not None:
        span.ids, span.limit = box.rows(span.ids.view(-1).clamp(0, box.sizes[0] - 1)), _NO_LIMIT
    elif len(box.ranges[0]) == 1:
        span.first = box.ranges[0][0][0]
    else:
        span.ids = box.indices(0, device)
    if box.sizes[1:] == box.shape[1:]:
        return
    if len(box.ranges[1]) == 1 and box.sizes[2:] == box.shape[2:]:
        span.first_column = reals * box.ranges[1][0][0] * math.prod(box.shape[2:])
    else:
        span.columns = (reals * box.columns(device)[:, None] + torch.arange(reals, device=device)).flatten()


def _rows(tensor: Tensor, wants: int, seed: int, share: int | None) -> Span:
    """Each index of the first dimension is a row."""
    count = len(tensor) if tensor.dim() else 1
    values = _real(tensor)
    width = values.numel() // count if count else 0
    if values.is_contiguous():
        return Span(values, wants, count, width, width, seed, share)
    if values.detach()[0].is_contiguous():
        return Span(values, wants, count, width, values.stride(0), seed, share)
    return Span(values.detach().contiguous(), wants, count, width, width, seed, share)


@cache
def _is_wide(dtype: torch.dtype) -> bool:
    """Whether kernels read its values as float64."""
    return dtype in (torch.float64, torch.complex128) or not (dtype.is_floating_point or dtype.is_complex)


def _is_plain(tensor: Tensor) -> bool:
    return not (tensor.is_complex() or tensor.is_neg())


def _real(tensor: Tensor) -> Tensor:
    if _is_plain(tensor):
        return tensor
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _with_floats(span: Span, kind: Kind) -> Iterator[Span]:
    """The bits of any other dtype are hashed as they are, and its values are converted for the rest."""
    if span.values.dtype in FLOATS or not span.wants & (PEAK | SKETCH):
        yield span
        return
    floating = span.values.is_floating_point()  # of 8 bits, so bfloat16 has all its values
    # Integers are finite, and quantised weights are too many to convert.
    if not floating and kind in ("finite", "checked"):
        span.wants &= ~PEAK
        yield span
        return
    values = span.matrix().to(torch.bfloat16 if floating else torch.float64, memory_format=torch.contiguous_format)
    yield structs.replace(
        span, values=values, wants=span.wants & ~HASH, seed=0, offset=0, stride=span.width, digests=None
    )
    if span.wants & HASH:
        span.wants = HASH
        yield span
