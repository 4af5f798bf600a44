import pytest
import torch

from rig.virtual import virtual_gpus

DENSE = [[1.0, 0, 0, 2], [0, 0, 3, 0], [0, 4, 0, 0], [5, 0, 0, 6]]
SPARSIFIERS = {
    "coo": lambda dense: dense.to_sparse(),
    "hybrid": lambda dense: dense.to_sparse(1),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 2)),
}


@pytest.fixture
def gpus():
    """Four virtual GPUs. The value holds their notes."""
    notes = {}
    with virtual_gpus(4, on_note=notes.__setitem__):
        notes.clear()  # of threads that other tests left
        yield notes


@pytest.fixture(params=SPARSIFIERS)
def sparse(request, gpus):
    """A 4x4 CPU matrix in each sparse layout."""
    return SPARSIFIERS[request.param](torch.tensor(DENSE))
