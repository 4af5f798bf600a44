"""Comparison by value, checked against dense arithmetic."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rig.sparse.comparison import mismatch
from rig.sparse.entries import Entries

COMPRESSED = [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


def compared(first, second, rtol=0.0, atol=0.0):
    return mismatch(Entries.of(first), Entries.of(second), rtol=rtol, atol=atol, equal_nan=False)


def disguised(draw, dense, random):
    """The same value in any layout: with explicit zeros, and in COO shuffled and split into duplicates."""
    layout = draw(st.sampled_from([torch.strided, torch.sparse_coo, *(COMPRESSED if dense.dim() > 1 else [])]))
    if layout is torch.strided:
        return dense
    if layout is torch.sparse_coo:
        dims = draw(st.integers(min(1, dense.dim()), dense.dim()))
        noise = torch.randint(-1, 2, dense.shape, generator=random).to(dense.dtype)
        halves = (dense - noise).to_sparse(dims), noise.to_sparse(dims)
        indices, values = torch.cat([h.indices() for h in halves], 1), torch.cat([h.values() for h in halves])
        order = torch.randperm(len(values), generator=random)
        return torch.sparse_coo_tensor(indices[:, order], values[order], dense.shape, is_coalesced=draw(st.booleans()))
    batch = draw(st.integers(0, dense.dim() - 2))
    blocks = layout in COMPRESSED[2:]
    block = [draw(st.sampled_from([1, size])) for size in dense.shape[batch : batch + 2]] if blocks else None
    # Batches must store equally many entries, so they store all.
    shift = 100 if batch else 0
    stored = (dense + shift).to_sparse(layout=layout, blocksize=block, dense_dim=dense.dim() - 2 - batch)
    stored.values().sub_(shift)
    return stored


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64], ids=str)
@given(data=st.data(), shape=st.lists(st.integers(1, 4), max_size=4), seed=st.integers(0, 999), changed=st.booleans())
def test_it_finds_the_rows_that_dense_arithmetic_finds(dtype, data, shape, seed, changed):
    random = torch.Generator().manual_seed(seed)

    def scattered():
        return (torch.randint(-4, 5, shape, generator=random) * (torch.rand(shape, generator=random) < 0.4)).to(dtype)

    first = scattered()
    second = first + scattered() * changed
    rtol, atol = data.draw(st.sampled_from([(0.0, 0.0), (0.0, 1.5), (0.6, 0.0)]))
    wrong = ~torch.isclose(first.to(torch.complex128), second.to(torch.complex128), rtol, atol)
    found = compared(disguised(data.draw, first, random), disguised(data.draw, second, random), rtol, atol)
    assert (found is not None) == bool(wrong.any())
    if found is not None:
        assert found.elements == wrong.sum()
        assert found.rows.tolist() == wrong.nonzero()[:, :1].unique().tolist()
        assert (found.first, found.second) == (first[found.index].item(), second[found.index].item())


def test_a_tensor_too_large_to_densify():
    shape, last = (2**31, 2**31), 2**31 - 1
    first = torch.sparse_coo_tensor([[last, 0, last], [5, 0, 5]], [1.0, 0.0, 2.0], shape)
    assert compared(first, torch.sparse_coo_tensor([[last], [5]], [3.0], shape)) is None
    assert compared(first, first * 2).index == (last, 5)


def test_duplicates_are_summed_without_saturating():
    ones = torch.sparse_coo_tensor(torch.zeros(1, 1024), torch.ones(1024, dtype=torch.bfloat16), (1,))
    assert compared(ones, torch.tensor([1024.0], dtype=torch.bfloat16)) is None


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
def test_no_entries(shape):
    zeros = torch.zeros(shape, dtype=torch.bool)
    for other in (zeros, zeros.to_sparse(), zeros.to_sparse(1), zeros.to_sparse_csr()):
        assert compared(other, zeros.to_sparse()) is None
