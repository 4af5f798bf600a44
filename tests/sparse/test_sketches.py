import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rig.sparse import layouts, scan, sketches
from rig.sparse.reads import Read, spans

INT_MAX = 2**31 - 1


class CudaLimits(TorchDispatchMode):
    """Refuses what CUDA does, and notes the largest tensor that is made."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("dot", "mm", "sort", "nonzero"):
            assert all(size <= INT_MAX for each in args if torch.is_tensor(each) for size in each.shape), function
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not function.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("shape", [(2**24, 128), (2**31,), (1, 2**31)], ids=str)
def test_a_tensor_of_2_to_the_31_values_is_read_in_parts(shape, monkeypatch):
    monkeypatch.setattr(sketches, "_is_exact", lambda device: True)  # autocast knows no meta device
    tensor = torch.empty(shape, device="meta")
    with CudaLimits() as limits:
        assert sketches.sketch(tensor).shape == (sketches.PROJECTIONS + 1,)
        assert layouts.peak(tensor).shape == ()
        if len(shape) == 1:
            assert scan.scan(*spans(Read("fingerprint", [tensor[: 2**26]]))).hashed.shape == ()
    assert limits.largest <= tensor.nbytes / 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(), (50,), (23, 3), (3, 23)], ids=str)
def test_a_sketch_is_the_same_in_parts(shape, dtype, monkeypatch):
    dense = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    whole = sketches.sketch(dense)
    monkeypatch.setattr(sketches, "_CHUNK", 7)
    monkeypatch.setattr(sketches, "_LARGEST_BLOCK", 16)
    for tensor in (dense, dense.to_sparse(1)) if shape else (dense,):
        torch.testing.assert_close(sketches.sketch(tensor), whole, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_repeats_are_counted_over_several_sorts(monkeypatch):
    monkeypatch.setattr(layouts, "_LONGEST_SORT", 3)
    tensor = torch.sparse_coo_tensor([[4, 1, 4, 4, 2, 4, 4]], torch.ones(7), (5,), check_invariants=True)
    with CudaLimits():
        assert layouts.most_repeats(tensor._indices()[0]) == 5
