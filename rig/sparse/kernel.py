"""Reads tensors on the CPU with kernel.c, in the build that suits the processor. Without one, `scan` reads them."""

import ctypes
import hashlib
import struct
from collections.abc import Iterable
from ctypes import c_char_p, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rig.sparse import scan, sketches
from rig.sparse.reads import FLOATS, Read, Reading, Span, is_exact, reading, spans

SOURCE = Path(__file__).with_name("kernel.c")
_HEAD, _BODY = (
    struct.Struct("Qq"),
    struct.Struct("4Q10q"),
)  # of kernel.c's Span: what differs at each call, and the rest
_TOTAL = struct.Struct("2Q6d")
_GATHER, _ASCENDING = 8, 16
_TYPES = {dtype: number for number, dtype in enumerate(FLOATS)}
_BATCH_BYTES = 1 << 22  # after so many, the kernel is called and the reads' temporary tensors are freed
_MOST_CACHED = 1 << 14


class Kernel:
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name, self._library = name, library
        library.prepare()
        library.scan.argtypes, library.scan.restype = [c_char_p, c_int64, c_char_p, c_void_p], None
        library.most_repeats.argtypes = [c_void_p, c_int64]
        library.first_changed_row.argtypes = [c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_int64]
        library.most_repeats.restype = library.first_changed_row.restype = c_int64
        # For a read of one whole contiguous tensor: its packed span, its bytes, and those of one value.
        self._packed: dict[tuple[Any, ...], tuple[bytes, int, int]] = {}

    def measure(self, reads: Iterable[Read]) -> list[Reading]:
        readings: list[Reading] = []
        batch: list[Read] = []
        packed: list[bytes] = []
        kept: list[Span] = []
        size, known, head = 0, self._packed, _HEAD.pack
        for read in reads:
            key = divided = None
            if len(read.tensors) == 1 and read.window is None and read.ids is None and read.digests is None:
                tensor = read.tensors[0]
                if tensor.layout is torch.strided and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
                    key = read.kind, tensor.dtype, tensor.shape, read.share, read.spread, read.box
            if (found := known.get(key)) and (at := tensor.data_ptr()) != tensor.storage_offset() * found[2]:
                packed.append(head(at, len(batch)) + found[0])
                size += found[1]
            elif all(map(_is_in_memory, divided := spans(read))):
                bodies = list(map(_body, divided))
                packed += [head(_address(span), len(batch)) + body for span, body in zip(divided, bodies, strict=True)]
                size += sum(span.values.nbytes for span in divided)
                kept += divided
                if key and len(divided) == 1 and _is_whole(divided[0], tensor):
                    if len(known) >= _MOST_CACHED:
                        known.clear()
                    known[key] = bodies[0], tensor.nbytes, tensor.itemsize
            else:
                readings += [*self._run(batch, packed), scan.measure(read)]
                batch, packed = [], []
                continue
            batch.append(read)
            if size > _BATCH_BYTES:
                readings += self._run(batch, packed)
                batch, packed, kept, size = [], [], [], 0
        return readings + self._run(batch, packed) if batch else readings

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

    def _run(self, batch: list[Read], packed: list[bytes]) -> list[Reading]:
        totals = bytearray(_TOTAL.size * (len(batch) or 1))
        tables = _tables() if any(read.kind == "sketch" for read in batch) else None
        self._library.scan(b"".join(packed), len(packed), tables, ctypes.byref(ctypes.c_char.from_buffer(totals)))
        return [
            f"{total[0]:016x}"
            if (kind := read.kind) == "fingerprint"
            else reading(kind, kind == "sketch" and is_exact(read), total[0], total[2], total[1], total[3:])
            for read, total in zip(batch, _TOTAL.iter_unpack(totals), strict=False)
        ]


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
    return tensor.dtype is torch.int64 and tensor.is_contiguous() and _has_memory(tensor)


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


def _has_memory(tensor: Tensor) -> bool:
    """A storage that was freed, as FSDP does, starts at the address 0."""
    return tensor.is_cpu and (tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or not tensor.numel())


def _is_in_memory(span: Span) -> bool:
    if span.digests is not None and span.digests.shape != (span.count,):
        raise ValueError(f"{span.count} rows do not fit digests of the shape {list(span.digests.shape)}")
    listed = (span.ids, span.columns, span.digests)
    return _has_memory(span.values) and all(each is None or is_vector(each) for each in listed)


def _is_whole(span: Span, tensor: Tensor) -> bool:
    return span.values is tensor and not span.offset and span.ids is None and span.columns is None


def _address(span: Span) -> int:
    return span.values.data_ptr() + span.offset * span.values.itemsize


def _body(span: Span) -> bytes:
    return _BODY.pack(
        0 if span.ids is None else span.ids.data_ptr(),
        0 if span.columns is None else span.columns.data_ptr(),
        0 if span.digests is None else span.digests.data_ptr(),
        span.seed,
        span.wants | _GATHER * span.gather | _ASCENDING * span.ascending,
        _TYPES.get(span.values.dtype, len(_TYPES)),
        span.values.itemsize,
        span.count,
        span.width,
        span.stride,
        span.first,
        span.limit,
        span.first_column,
        -1 if span.share is None else span.share,
    )
