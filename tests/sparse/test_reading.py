import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rig.sparse.fingerprints import fingerprint
from rig.sparse.invariants import violation
from rig.sparse.layouts import coalesced, parts, peak
from tests.toys import LAYOUTS, sparse

matrices = st.lists(st.sampled_from([0.0, 0.0, 1.0, -2.5]), min_size=24, max_size=24).map(
    lambda values: torch.tensor(values).view(4, 6)
)


def torch_accepts(build, *arguments, **keywords):
    try:
        build(*arguments, **keywords, check_invariants=True)
    except RuntimeError:
        return False
    return True


@given(matrices, matrices, st.sampled_from(LAYOUTS))
def test_fingerprints_are_equal_exactly_when_values_are(first, second, layout):
    ours, theirs = sparse(first, layout), sparse(second, layout)
    assert (fingerprint(ours) == fingerprint(theirs)) == torch.equal(first, second)
    assert fingerprint(ours) == fingerprint(sparse(first.clone(), layout))
    assert (violation(ours), peak(ours)) == (None, first.abs().max())


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 4)), max_size=4), st.booleans())
def test_coo_invariants_agree_with_torch(entries, marked):
    arguments = (torch.tensor(entries, dtype=torch.long).view(-1, 2).t(), torch.ones(len(entries)), (3, 4))
    tensor = torch.sparse_coo_tensor(*arguments, is_coalesced=marked, check_invariants=False)
    assert (violation(tensor) is None) == torch_accepts(torch.sparse_coo_tensor, *arguments, is_coalesced=marked)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc])
@given(middle=st.integers(-1, 4), indices=st.lists(st.integers(0, 2), min_size=3, max_size=3))
def test_compressed_invariants_agree_with_torch(layout, middle, indices):
    blocked = layout in (torch.sparse_bsr, torch.sparse_bsc)
    values, size = (torch.ones(3, 2, 2), (4, 4)) if blocked else (torch.ones(3), (2, 2))
    arguments = (torch.tensor([0, middle, 3]), torch.tensor(indices), values, size)
    tensor = torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=False)
    valid = 0 <= middle <= 3 and max(indices) < 2
    valid = valid and all(line == sorted(set(line)) for line in (indices[:middle], indices[middle:]))
    assert (violation(tensor) is None) == valid
    assert not valid or torch_accepts(torch.sparse_compressed_tensor, *arguments, layout=layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.bool])
def test_a_fingerprint_depends_on_order_and_not_on_strides(dtype):
    tensor = torch.tensor([[1, 0, 0], [1, 1, 0]]).to(dtype)
    assert fingerprint(tensor) == fingerprint(tensor.t().contiguous().t()) != fingerprint(tensor.flip(0))
    assert fingerprint(tensor[0, 0]) == fingerprint(tensor[1, 1]) != fingerprint(tensor[:1, 0])


def test_reading_does_not_coalesce_the_tensor():
    tensor = torch.sparse_coo_tensor([[5, 5]], [1.0, 2.0], (10**12,), check_invariants=True)
    assert (peak(coalesced(tensor)), violation(tensor)) == (3, None)
    assert (tensor.is_coalesced(), parts(tensor)[1].tolist()) == (False, [1, 2])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_peak_shows_any_value_that_is_not_finite(bad):
    assert not math.isfinite(peak(torch.tensor([1.0, bad, -3.0])))
