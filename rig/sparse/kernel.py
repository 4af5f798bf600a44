"""Reads tensors on the CPU with kernel.c, in the build that suits the processor. Without one, `scan` reads them."""

import ctypes
import hashlib
import math
import struct
from collections.abc import Iterable
from ctypes import c_char, c_char_p, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rig.sparse import scan, sketches
from rig.sparse.plans import Packed, Piece, Plans
from rig.sparse.reads import FLOATS, Kind, Read, Reading, Span, finite_or_none, reading, spans

SOURCE = Path(__file__).with_name("kernel.c")
_BODY = struct.Struct("2Q8q").pack  # kernel.c's Span, after the head
_TOTAL = struct.Struct("QI4x6d")
_TERM = sketches.PROJECTIONS + 1
_GATHER, _ASCENDING = 8, 16
_TYPES = {dtype: number for number, dtype in enumerate(FLOATS)}
_BATCH_BYTES = 1 << 22  # after so many, the kernel is called and the reads' temporary tensors are freed


class Kernel:
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name, self._library = name, library
        library.prepare()
        library.scan.argtypes, library.scan.restype = [c_char_p, c_int64, c_char_p, c_void_p, c_int64], None
        library.most_repeats.argtypes = [c_void_p, c_int64]
        library.first_changed_row.argtypes = [c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_int64]
        library.most_repeats.restype = library.first_changed_row.restype = c_int64
        pointer: Any = c_void_p
        number: Any = c_int64
        library.bag_terms.argtypes = [pointer, *[number] * 4, pointer, number, number, c_char_p, pointer]
        library.sketch_terms.argtypes = [pointer, pointer, number, c_char_p, pointer]
        library.first_wrong_row.argtypes = [
            *(pointer, number, number, number, number),
            *(pointer, number, pointer, pointer, number),
            *(pointer, pointer, number, c_char_p, c_char_p),
        ]
        library.first_wrong_row.restype, library.sketch_terms.restype = number, None
        self._plans = Plans(torch.device("cpu"), _pieces)

    def measure(self, reads: Iterable[Read]) -> list[Reading]:
        readings: list[Reading] = []
        kinds: list[Kind] = []
        packed, size, pack = Packed(), 0, self._plans.pack
        for read in reads:
            if added := pack(read, len(kinds), packed):
                size += added
            elif None not in (divided := list(map(_pieces, own := spans(read)))):
                for span, pieces in zip(own, divided, strict=True):
                    packed.add(span, len(kinds), pieces or [])
                    size += span.values.nbytes
            else:
                readings += [*self._run(kinds, packed), scan.measure(read)]
                kinds, packed, size = [], Packed(), 0
                continue
            kinds.append(read.kind)
            if size > _BATCH_BYTES:
                readings += self._run(kinds, packed)
                kinds, packed, size = [], Packed(), 0
        return readings + self._run(kinds, packed) if kinds else readings

    def most_repeats(self, ids: Tensor) -> int:
        """This and the next take what `is_vector` accepts."""
        if not (most := int(self._library.most_repeats(ids.data_ptr(), ids.numel()))):
            raise MemoryError("cannot count the repeats of a gradient's rows")
        return most

    def first_changed_row(self, before: Tensor, after: Tensor, exempt: Tensor, first: int) -> int | None:
        length, count = min(before.numel(), after.numel()), exempt.numel()
        row = self._library.first_changed_row(
            before.data_ptr(), after.data_ptr(), length, exempt.data_ptr(), count, first
        )
        return None if row < 0 else first + int(row)

    def bag_terms(self, gradient: Tensor, first_column: int, lengths: Tensor | None, mean: bool, count: int) -> Tensor:
        """This and the next two take what `is_matrix` and `is_vector` accept, and compute what bags.py defines."""
        bags, width = gradient.shape
        if bags != (count if lengths is None else lengths.numel()):
            raise ValueError(f"a gradient of {bags} rows does not fit its bags")
        terms = torch.empty(count, _TERM, dtype=torch.float64, device="cpu")
        matrix = gradient.data_ptr(), gradient.stride(0), bags, width, first_column
        if not self._library.bag_terms(*matrix, _start(lengths), mean, count, _tables(), terms.data_ptr()):
            raise MemoryError("cannot project a gradient's rows")
        return terms

    def sketch_terms(self, ids: Tensor, terms: Tensor) -> Tensor:
        sketch = torch.empty(_TERM, dtype=torch.float64, device="cpu")
        self._library.sketch_terms(*_listed_terms(ids, terms), _tables(), sketch.data_ptr())
        return sketch

    def first_wrong_row(
        self,
        table: Tensor,
        first_column: int,
        sampled: tuple[Tensor, Tensor, Tensor | None],
        looked_up: tuple[Tensor, Tensor],
        numbers: tuple[float, float, float, float],
    ) -> int:
        """`sampled`: some rows' ids, earlier weights and divisors. `looked_up`: all ids, and their terms."""
        (sample, before, divisors), (height, width) = sampled, table.shape
        count, divided = sample.numel(), 0 if divisors is None else divisors.shape[1]
        fits = before.shape == (count, width) and before.is_contiguous() and is_vector(sample)
        if divisors is not None:
            fits = fits and divisors.shape in ((count, 1), (count, width)) and divisors.is_contiguous()
        if not fits:
            raise ValueError(f"{count} sampled rows do not fit their weights or divisors")
        row = self._library.first_wrong_row(
            *(table.data_ptr(), table.stride(0), height, width, first_column),
            *(sample.data_ptr(), count, before.data_ptr(), _start(divisors), divided),
            *_listed_terms(*looked_up),
            struct.pack("4d", *numbers),
            _tables(),
        )
        if row < 0:
            raise MemoryError("cannot sum the gradient of the sampled rows")
        return int(row)

    def _run(self, kinds: list[Kind], packed: Packed) -> list[Reading]:
        records, totals = packed.records, bytearray(_TOTAL.size * (len(kinds) + 1))
        tables = _tables() if "sketch" in kinds else None
        self._library.scan(
            b"".join(records), len(records), tables, ctypes.addressof(c_char.from_buffer(totals)), len(kinds)
        )
        readings: list[Reading] = []
        for kind, total in zip(kinds, _TOTAL.iter_unpack(totals), strict=False):  # a buffer cannot be empty
            if kind == "fingerprint":
                readings.append(total[0].to_bytes(8).hex())
            elif kind == "sketch":
                sums = list(total[3:])
                readings.append(sums if math.isfinite(sum(sums)) else list(map(finite_or_none, sums)))
            else:
                readings.append(reading(kind, False, total[0], total[2], total[1], ()))
        return readings


def load(folder: Path = SOURCE.parent) -> list[Kernel]:
    """The builds that this processor can run, the quickest first. One from other source is left out."""
    if (portable := _open(folder, "portable")) is None:
        return []
    avx2 = _open(folder, "avx2") if portable.can_run_avx2() else None
    return [Kernel(name, each) for name, each in (("AVX2", avx2), ("portable C", portable)) if each is not None]


@cache
def best() -> Kernel | None:
    return next(iter(load()), None)


def is_vector(tensor: Tensor) -> bool:
    """Whether a kernel can take it as an array of int64."""
    return tensor.dtype is torch.int64 and tensor.is_contiguous() and _address(tensor) is not None


def is_matrix(tensor: Tensor) -> bool:
    """Whether a kernel can take it as rows of adjacent float32."""
    plain = type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.layout is torch.strided
    shaped = plain and tensor.dim() == 2 and tensor.numel() > 0 and tensor.stride(1) == 1
    return shaped and not tensor.is_neg() and _address(tensor) is not None


def source_digest() -> str:
    return "sha256_" + hashlib.sha256(SOURCE.read_bytes()).hexdigest()


def _open(folder: Path, name: str) -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(folder / f"_kernel_{name}.abi3.so"))
        library.source_digest.restype = c_char_p
        return library if library.source_digest() == source_digest().encode() else None
    except (OSError, AttributeError):
        return None


@cache
def _tables() -> bytes:
    return b"".join(each.numpy().tobytes() for axis in (0, 1) for each in sketches.tables(axis, torch.device("cpu")))


def _start(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _listed_terms(ids: Tensor, terms: Tensor) -> tuple[int, int, int]:
    fits = terms.shape == (ids.numel(), _TERM) and terms.dtype is torch.float64 and terms.is_contiguous()
    if not (fits and _address(terms) is not None and is_vector(ids)):
        raise ValueError(f"terms of the shape {list(terms.shape)} do not fit {ids.numel()} ids")
    return ids.data_ptr(), terms.data_ptr(), ids.numel()


def _address(tensor: Tensor) -> int | None:
    """`None` unless it is in the CPU's memory. A storage that was freed, as FSDP does, starts at the address 0."""
    if not tensor.is_cpu:
        return None
    return at if (at := tensor.data_ptr()) != tensor.storage_offset() * tensor.itemsize or not tensor.numel() else None


def _pieces(span: Span) -> list[Piece] | None:
    """`None` if some of its tensors are not in the CPU's memory."""
    values, digests = span.values, span.digests
    if digests is not None and values.is_cpu and not (digests.shape == (span.count,) and is_vector(digests)):
        raise ValueError(f"{span.count} rows do not fit digests of {digests.dtype} and the shape {list(digests.shape)}")
    columns = 0 if span.columns is None else _address(span.columns)
    if _address(values) is None or columns is None or (span.ids is not None and _address(span.ids) is None):
        return None
    body = _BODY(
        columns,
        span.seed,
        span.wants | _GATHER * span.gather | _ASCENDING * span.ascending,
        _TYPES.get(values.dtype, len(_TYPES)),
        values.itemsize,
        span.width,
        span.stride,
        span.limit,
        span.first_column,
        -1 if span.share is None else span.share,
    )
    return [Piece(span.offset * values.itemsize, span.count, span.first, body)]
