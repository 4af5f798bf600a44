"""What DDP does with sparse tensors, with two gloo ranks that share one GPU."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import rig

# The marker would give each rank a GPU of its own.
pytestmark = [pytest.mark.distributed(world_size=2, device="cpu"), pytest.mark.usefixtures("one_gpu")]


class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 2, sparse=True, **options), nn.Linear(2, 4)

    def forward(self, ids, *, skip=False):
        return self.head(self.head.weight if skip else self.table(ids))


def backward(ddp, rank, **options):
    ddp(torch.tensor([rank, 3, 3]).cuda(), **options).sum().backward()


def test_a_sparse_gradient_comes_back_averaged_and_coalesced(rank):
    table = nn.Embedding(4, 1, sparse=True).cuda()
    ddp, optimizer = DDP(table), torch.optim.SparseAdam(table.parameters())
    backward(ddp, rank)
    optimizer.step()
    assert table.weight.grad.is_coalesced()
    rig.assert_close(table.weight.grad, torch.tensor([[0.5], [0.5], [0], [2]]))
    rig.assert_placement([table, optimizer], "cuda:0")
    rig.assert_same_across_ranks([table, optimizer])


def test_the_constructor_refuses_sparse_buffers_and_parameters():
    coo, csr, learned = Net(), Net(), Net()
    coo.register_buffer("matrix", torch.eye(2).to_sparse())
    csr.register_buffer("matrix", torch.eye(2).to_sparse_csr())
    learned.matrix = nn.Parameter(torch.eye(2).to_sparse())
    for net, message in (
        (coo, "No support for sparse tensors"),
        (csr, "do not have is_contiguous"),
        (learned, "parse"),
    ):
        with pytest.raises(RuntimeError, match=message):
            DDP(net.cuda())


def test_a_plain_attribute_and_an_ignored_buffer_are_never_synchronised(rank):
    net = Net()
    net.matrix = (torch.eye(2) + rank).to_sparse()
    net.register_buffer("ignored", net.matrix.clone())
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["ignored"])
    backward(DDP(net.cuda()), rank)
    assert (net.matrix.device.type, net.ignored.device.type) == ("cpu", "cuda")
    rig.assert_close([net.matrix, net.ignored], [torch.eye(2) + rank] * 2)


def test_an_unused_table_fails(rank):
    ddp = DDP(Net().cuda(), find_unused_parameters=True)
    with pytest.raises(RuntimeError, match="Expected sparse gradient to be defined"):
        backward(ddp, rank, skip=True)


def test_a_table_tied_to_a_linear_layer_fails(rank):
    net = Net()
    net.head.weight = net.table.weight
    ddp = DDP(net.cuda())
    with pytest.raises(RuntimeError, match="Expected variable to have sparse gradient"):
        backward(ddp, rank)


def test_half_precision_compression_fails(rank):
    ddp = DDP(nn.Embedding(4, 2, sparse=True).cuda())
    ddp.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
        backward(ddp, rank)


def test_max_norm_makes_the_ranks_diverge(rank):
    net = Net(max_norm=1e-3).cuda()
    backward(DDP(net), rank)
    with pytest.raises(AssertionError, match=r"table\.weight differs in rows 0, 1 "):
        rig.assert_same_across_ranks(net)


def test_rank_zero_s_buffers_overwrite_the_others(rank):
    net = Net()
    net.register_buffer("total", torch.zeros(1))
    ddp = DDP(net.cuda())
    net.total += rank + 1
    backward(ddp, rank)
    assert net.total.item() == 1
