"""Packs spans into the records that the C and Triton kernels take, and keeps the plans that make this quick.

A record is a head of six int64, with all that may differ between two reads of like tensors, and a body in the kernel's
own format. For a contiguous tensor the bodies follow from its dtype and shape, so they are made once.
"""

import struct
from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor, UntypedStorage, nn

from rig.sparse.reads import FLOATS, HASH, WANTS, Read, Span, spans

HEAD = ("values", "total", "ids", "digests", "count", "first")
"""`total` is the index of the reading to which the span adds. An address is 0 for `None`."""

_head, _start_of_head, _rest_of_head = (struct.Struct(f"{words}q").pack for words in (6, 2, 4))
_PLAIN, _STRIDED = (Tensor, nn.Parameter), torch.strided
_MOST_PLANS = 1 << 14


class Piece(Struct, gc=False):
    """What a kernel makes of a span, or of a part of it."""

    offset: int  # in bytes, from the address of the span's `values`
    count: int
    first: int
    body: bytes


class _Plan(Struct, gc=False):
    size: int  # of a value, in bytes
    row: int  # likewise of a row
    length: int  # and of the tensor
    fixed: list[tuple[int, bytes]]  # each piece's offset, and its record after `total`
    bodies: list[bytes]  # in place of these: of the pieces whose heads depend on a window, ids or digests


class Packed(Struct, gc=False):
    """Records, and the memory that they point into.

    It keeps storages, since a tensor can lose its own: through `.data`, or if it is sparse, by any change in place.
    """

    records: list[bytes] = []
    storages: list[UntypedStorage] = []

    def add(self, span: Span, total: int, pieces: list[Piece]) -> None:
        tensors = span.values, span.ids, span.digests, span.columns
        self.storages += [each.untyped_storage() for each in tensors if each is not None]
        address, ids, digests = (0 if each is None else each.data_ptr() for each in tensors[:3])
        self.records += [_head(address + e.offset, total, ids, digests, e.count, e.first) + e.body for e in pieces]


class Plans:
    def __init__(self, device: torch.device, divide: Callable[[Span], list[Piece] | None]) -> None:
        """A body must not depend on the head. `divide` returns `None` for a span that needs more than its records."""
        self._device, self._divide = device, divide
        self._plans: dict[object, _Plan | None] = {}

    def pack(self, read: Read, total: int, packed: Packed) -> int:
        """Append the read's records, and return the bytes of its values. If it has no plan, only return 0.

        A kernel follows these addresses, so the memory of every tensor is checked at every call.
        """
        if len(tensors := read.tensors) != 1 or type(tensor := tensors[0]) not in _PLAIN:
            return 0
        if tensor.layout is not _STRIDED:
            return self._pack_entries(read, total, packed) if tensor.is_sparse else 0
        if not tensor.is_contiguous() or tensor.is_neg() or tensor.device != self._device:
            return 0
        form = (read.window is None) + 2 * (read.ids is None) + 4 * (read.digests is None)
        key = read.kind, tensor.dtype, tensor.shape, read.share, read.spread, read.box, form
        if (plan := self._plans.get(key) or self._plan(key, read, tensor)) is None:
            return 0
        if not (address := _address(tensor, plan.size, plan.length, packed)):
            return 0
        if plan.bodies:
            return self._pack_rows(read, total, packed, plan, address)
        for offset, rest in plan.fixed:
            packed.records.append(_start_of_head(address + offset, total) + rest)
        return plan.length

    def _pack_rows(self, read: Read, total: int, packed: Packed, plan: _Plan, address: int) -> int:
        window, ids, digests, height = read.window, read.ids, read.digests, plan.length // plan.row
        start, stop, _ = (0, height if ids is None else 0, 1) if window is None else window.indices(height)
        count, listed = max(0, stop - start), 0 if ids is None else ids.numel()
        at_ids, at_digests = self._vector(ids, listed, packed), self._vector(digests, count, packed)
        if (ids is not None and not at_ids) or (digests is not None and not (at_digests and digests.dim() == 1)):
            return 0
        if window is not None or ids is None:
            head = _head(address + start * plan.row, total, 0, at_digests, count, start)
            packed.records.append(head + plan.bodies[0])
        if ids is not None:
            packed.records.append(_head(address, total, at_ids, 0, listed, 0) + plan.bodies[-1])
        return max(1, (count + listed) * plan.row)

    def _pack_entries(self, read: Read, total: int, packed: Packed) -> int:
        """Of a COO tensor that is sparse in its rows alone."""
        [tensor], whole = read.tensors, read.window is None and read.ids is None and read.digests is None
        if not whole or read.box is not None or tensor.sparse_dim() != 1:
            return 0
        values = tensor._values()
        shape = values.shape
        if not shape or not (ids := self._vector(tensor._indices(), count := shape[0], packed)):
            return 0
        if not values.is_contiguous() or values.is_neg() or values.device != self._device:
            return 0
        key = read.kind, values.dtype, tensor.shape, shape[1:], read.share, tensor.is_coalesced()
        if (plan := self._plans.get(key) or self._plan(key, read, values)) is None:
            return 0
        if not (address := _address(values, plan.size, count * plan.row, packed)):
            return 0
        packed.records.append(_head(address, total, ids, 0, count, 0) + plan.bodies[0])
        return count * plan.row

    def _vector(self, tensor: Tensor | None, length: int, packed: Packed) -> int:
        """The address of so many adjacent int64, or 0."""
        if type(tensor) is not Tensor or tensor.layout is not _STRIDED or tensor.dtype is not torch.int64:
            return 0
        fits = tensor.numel() == length > 0 and tensor.is_contiguous() and tensor.device == self._device
        return _address(tensor, 8, 8 * length, packed) if fits and not tensor.is_neg() else 0

    def _plan(self, key: object, read: Read, values: Tensor) -> _Plan | None:
        """For a key that has no plan, either because it is new or because it cannot have one."""
        if key in self._plans:
            return None
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan = self._new_plan(read, values)
        return plan

    def _new_plan(self, read: Read, values: Tensor) -> _Plan | None:
        """From the spans of one read. None of them may need a copy, or a tensor that the read does not have."""
        by_rows = read.window is not None or read.digests is not None
        varies = by_rows or read.ids is not None or read.tensors[0].is_sparse
        as_stored = values.dtype in FLOATS or (WANTS[read.kind] == HASH and not values.is_complex())
        if not as_stored or not values.numel() or (by_rows and values.dim() < 2):
            return None
        if varies and (read.spread is not None or read.box is not None or not values.dim()):
            return None
        if read.kind == "sketch" and (by_rows or read.ids is not None):
            return None
        length = values.nbytes
        plan = _Plan(values.itemsize, length // values.shape[0] if values.dim() else length, length, [], [])
        for span in spans(read):
            pieces = self._divide(span)
            if pieces is None or span.columns is not None or (span.ids is not None and not varies):
                return None
            if not varies:
                at = span.values.data_ptr() - values.data_ptr()
                plan.fixed += [(at + e.offset, _rest_of_head(0, 0, e.count, e.first) + e.body) for e in pieces]
            elif [(each.count, each.first) for each in pieces] == [(span.count, span.first)]:
                plan.bodies.append(pieces[0].body)
            else:
                return None
        return plan


def _address(tensor: Tensor, size: int, length: int, packed: Packed) -> int:
    """0 unless so many bytes follow it, and it is aligned. A storage that was freed, as FSDP does, starts at 0."""
    packed.storages.append(storage := tensor.untyped_storage())
    address, skipped = tensor.data_ptr(), tensor.storage_offset() * size
    fits = address != skipped and not address % size and skipped + length <= storage.nbytes()
    return address if fits else 0
