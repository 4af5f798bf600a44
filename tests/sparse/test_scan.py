"""The definition of the readings: what must change a fingerprint, and what must not."""

import itertools
import math

import pytest
import torch

from rig.sparse import scan, sketches
from rig.sparse.boxes import Box
from rig.sparse.reads import SHARES, Read, as_sketch
from tests.sparse.random_reads import assert_same, random_reads


def fingerprint(*tensors, **options):
    return scan.measure(Read("fingerprint", tensors, **options))


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def test_the_hash_is_that_of_its_name_in_the_journal():
    assert fingerprint(torch.arange(3000.0).view(2, -1), torch.arange(5)) == "7ef4a05de3082ed2"


def test_the_multipliers_are_distinct_and_have_32_bits():
    multipliers = scan.multipliers(torch.device("cpu")).tolist()
    assert len(set(multipliers)) == len(multipliers)
    assert 0 < min(multipliers) <= max(multipliers) < 2**32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_flipped_bits_swaps_and_pairs_of_signs_all_give_other_fingerprints(dtype):
    tensor, changed = values(2, 3, dtype=dtype), []
    for byte, bit in itertools.product(range(tensor.nbytes), range(8)):
        changed.append(tensor.clone())
        changed[-1].view(-1).view(torch.uint8)[byte] ^= 1 << bit
    for pair in map(list, itertools.combinations(range(6), 2)):
        changed += [tensor.clone(), tensor.clone()]
        changed[-1].view(-1)[pair] *= -1
        changed[-2].view(-1)[pair] = tensor.view(-1)[pair[::-1]]
    long = values(2, 1024, dtype=dtype)
    changed += [tensor, tensor.flip(0), tensor.view(3, 2), long.view(-1), long.flip(0).view(-1)]
    changed += [torch.zeros(size, dtype=each) for size in (0, 1, 2) for each in (torch.float32, torch.int32)]
    assert len({fingerprint(each) for each in changed}) == len(changed)
    assert fingerprint(tensor, -tensor) != fingerprint(-tensor, tensor)


def test_a_reading_does_not_depend_on_strides_or_on_the_size_of_blocks(monkeypatch):
    reads = random_reads(0, 150)
    wanted = [scan.measure(read) for read in reads]
    monkeypatch.setattr(scan, "_CPU_CHUNK", 2048)
    for read, reading in zip(reads, wanted, strict=True):
        if read.tensors[0].layout is torch.strided:
            read.tensors = [each.resolve_conj().clone(memory_format=torch.contiguous_format) for each in read.tensors]
        assert_same(read, scan.measure(read), reading)


def test_sketches_have_the_weights_that_recordings_have():
    for read in random_reads(1, 400):
        whole = read.kind == "sketch" and read.share is None
        if whole and not scan.measure(Read("invalid", read.tensors)):
            *projections, squares = sketches.sketch(read.tensors[0], read.box, dtype=torch.float64).tolist()
            assert_same(read, scan.measure(read), as_sketch([*projections, math.sqrt(squares)], exact=True))


def test_only_the_window_and_the_listed_rows_count():
    table, rows = values(12, 4), {"window": slice(2, 4), "ids": torch.tensor([9, -1, 7, 12])}
    changed = [table.index_fill(0, torch.tensor(row), torch.nan) for row in range(12)]
    differs = [fingerprint(each, **rows) != fingerprint(table, **rows) for each in changed]
    assert differs == [row in (2, 3, 7, 9) for row in range(12)]
    assert [not scan.measure(Read("finite", [each], **rows)) for each in changed] == differs


def test_each_row_is_in_one_share_whatever_the_layout_and_the_shard():
    table = values(64, 6, dtype=torch.float64)
    assert scan.share_of(torch.arange(64)).bincount(minlength=SHARES).min() >= 3
    shards = [
        (table[:20], Box.at((64, 6), (0, 0), (20, 6))),
        (table.view(-1)[120:], Box.of_flattened((64, 6), 120, 384)),
    ]
    for share in range(SHARES):
        kept = table * (scan.share_of(torch.arange(64)) == share)[:, None]
        wanted = pytest.approx(scan.measure(Read("sketch", [kept]))[:-1])
        assert scan.measure(Read("sketch", [table], share=share))[:-1] == wanted
        assert scan.measure(Read("sketch", [table.to_sparse(1)], share=share))[:-1] == wanted
        parts = [scan.measure(Read("sketch", [each], box=box, share=share))[:-1] for each, box in shards]
        assert list(map(sum, zip(*parts, strict=True))) == wanted


def test_a_sketch_is_rounded_to_float32_where_that_loses_only_digits():
    assert as_sketch([0.1, 1e-60, -1e60, math.inf, 0.0]) == [torch.tensor(0.1).item(), 1e-60, -1e60, None, 0]
    assert as_sketch([0.1], exact=True) == [0.1]
