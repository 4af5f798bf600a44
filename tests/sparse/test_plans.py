"""A plan is used again for like tensors, and never gives a kernel an address that the tensor does not own."""

import struct

import pytest
import torch

from rig.sparse.plans import HEAD, Packed, Piece, Plans
from rig.sparse.reads import Read


class Packer:
    def __init__(self):
        self.divided = 0
        self.plans = Plans(torch.device("cpu"), self.divide)

    def divide(self, span):
        self.divided += 1
        return [Piece(span.offset * span.values.itemsize, span.count, span.first, b"")]

    def heads(self, read):
        packed = Packed()
        assert bool(self.plans.pack(read, 7, packed)) == bool(packed.records)
        return [dict(zip(HEAD, struct.unpack("6q", each), strict=True)) for each in packed.records]


def head(values, count, first=0, ids=None, digests=None):
    ids, digests = (0 if each is None else each.data_ptr() for each in (ids, digests))
    return {"values": values.data_ptr(), "total": 7, "ids": ids, "digests": digests, "count": count, "first": first}


def entries(count, values=None):
    values = torch.ones(count, 3) if values is None else values
    return torch.sparse_coo_tensor(torch.arange(count)[None], values, (9, 3), check_invariants=False)


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


def test_one_plan_serves_every_like_tensor_window_and_number_of_ids():
    packer = Packer()
    for start, stop, listed in [(0, 4, 2), (4, 8, 5), (8, 12, 3)]:
        table, ids, count = torch.ones(9, 3), torch.arange(listed), min(stop, 9) - start
        digests, gradient = torch.zeros(count, dtype=torch.int64), entries(listed)
        assert packer.heads(Read("summary", [table])) == [head(table, 9)]
        assert packer.heads(Read("summary", [table], window=slice(start, stop), ids=ids, digests=digests)) == [
            head(table[start:], count, start, digests=digests),
            head(table, listed, ids=ids),
        ]
        assert packer.heads(Read("sketch", [gradient])) == [head(gradient._values(), listed, ids=gradient._indices())]
        assert packer.divided == 4


@pytest.mark.parametrize(
    "table",
    [
        lambda: shrunk(torch.ones(9, 3)),
        lambda: torch.ones(3, 9).t(),
        lambda: torch.ones(9, 3)._neg_view(),
        lambda: torch.ones(9, 3, device="meta"),
        lambda: torch.frombuffer(bytearray(112), dtype=torch.float32, offset=1, count=27).view(9, 3),
        lambda: torch.ones(9, 3).as_subclass(type("Wrapper", (torch.Tensor,), {})),
    ],
)
def test_values_of_the_same_shape_that_lie_otherwise_do_not_get_the_plan(table):
    packer = Packer()
    for form in ({}, {"window": slice(2, 4)}, {"ids": torch.arange(2)}):
        assert packer.heads(Read("summary", [torch.ones(9, 3)], **form))
        assert not packer.heads(Read("summary", [table()], **form))


def test_neither_do_ids_digests_or_entries_that_do_not_fit():
    packer, table, good = Packer(), torch.ones(9, 3), torch.arange(4)
    wrong = [shrunk(torch.arange(4)), good.int(), good[:1].expand(4), good.to("meta")]
    assert packer.heads(Read("summary", [table], ids=good))
    assert not any(packer.heads(Read("summary", [table], ids=each)) for each in wrong)
    assert packer.heads(Read("summary", [table], window=slice(0, 4), digests=good))
    for each in (*wrong, good[:3], good.view(2, 2)):
        assert not packer.heads(Read("summary", [table], window=slice(0, 4), digests=each))
    assert packer.heads(Read("summary", [entries(4)]))
    shrunk((freed := entries(4))._values())
    for each in (freed, entries(4, torch.ones(3, 4).t())):
        assert not packer.heads(Read("summary", [each]))
