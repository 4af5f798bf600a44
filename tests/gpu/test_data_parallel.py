"""What DataParallel does with sparse tensors: with two replicas on one GPU, and with one on each of two."""

import copy

import pytest
import torch
from torch import nn

import rig


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, batch):
        return self.function(self, batch)


def product():
    return Calls(lambda self, batch: torch.sparse.mm(self.matrix, batch.t()).t() * self.weight)


@pytest.fixture(params=[[0, 0], [0, 1]], ids=["one GPU", "two GPUs"])
def device_ids(request, need):
    need(max(request.param) + 1)
    return request.param


@pytest.fixture
def replicated(device_ids):
    def replicated(module, batch=None):
        return nn.DataParallel(module.cuda(), device_ids)(torch.ones(4, 2) if batch is None else batch)

    return replicated


def test_a_sparse_gradient_is_that_of_the_cpu(replicated):
    plain = nn.Sequential(nn.Embedding(8, 3, sparse=True), nn.Linear(3, 2))
    parallel, ids = copy.deepcopy(plain), torch.tensor([0, 1, 1, 5, 1])
    replicated(parallel, ids).square().sum().backward()
    plain(ids).square().sum().backward()
    assert parallel[0].weight.grad.is_sparse
    rig.assert_placement(parallel, "cuda:0")
    rig.assert_close([p.grad for p in parallel.parameters()], [p.grad for p in plain.parameters()], rtol=1e-4)


def test_a_plain_attribute_stays_on_the_first_gpu_which_one_gpu_hides(replicated, device_ids):
    module = product()
    module.matrix = torch.eye(2).to_sparse().cuda()
    if device_ids == [0, 0]:
        assert replicated(module).sum().item() == 8
    else:
        with pytest.raises(RuntimeError, match=r"(?s)replica 1 on device 1.*same device"):
            replicated(module)


def test_a_coo_buffer_works(replicated):
    module = product()
    module.register_buffer("matrix", torch.eye(2).to_sparse())
    replicated(module).sum().backward()
    assert module.weight.grad.tolist() == [4, 4]


def test_a_csr_buffer_fails(replicated):
    module = product()
    module.register_buffer("matrix", torch.eye(2).to_sparse_csr())
    with pytest.raises(RuntimeError, match="Sparse CSR tensors do not have is_contiguous"):
        replicated(module)


def test_a_sparse_parameter_fails(replicated):
    module = product()
    module.matrix = nn.Parameter(torch.eye(2).to_sparse())
    with pytest.raises(NotImplementedError, match="aten::view"):
        replicated(module).sum().backward()


def test_a_sparse_input_or_output_fails(replicated):
    with pytest.raises(NotImplementedError, match="aten::as_strided"):
        replicated(Calls(lambda self, batch: batch.to_dense()), torch.ones(4, 2).to_sparse())
    with pytest.raises(NotImplementedError, match="aten::as_strided"):
        replicated(Calls(lambda self, batch: batch.to_sparse()))


def test_a_sparse_gradient_turns_dense_if_a_replica_skips_the_table(replicated):
    module = Calls(lambda self, ids: self.weight[None] if ids.item() else self.table(ids))
    module.table = nn.Embedding(2, 2, sparse=True)
    replicated(module, torch.arange(2)).sum().backward()
    assert module.table.weight.grad.layout is torch.strided
    assert module.table.weight.grad[:, 0].tolist() == [1, 0]


def test_only_the_first_replica_s_in_place_buffer_updates_survive(two_gpus):
    def update(self, batch):
        self.total.add_(batch.sum())
        self.rebound = self.rebound + 1
        return batch

    module = Calls(update)
    module.register_buffer("total", torch.zeros(1))
    module.register_buffer("rebound", torch.zeros(1))
    nn.DataParallel(module.cuda(), [0, 1])(torch.tensor([1.0, 2.0]))
    assert (module.total.item(), module.rebound.item()) == (1, 0)
