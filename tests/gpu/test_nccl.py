"""What NCCL takes and refuses: with one rank, and with one on each of two GPUs."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import rig

NO_SPARSE = "NCCL does not support all_reduce with sparse tensors"

pytestmark = pytest.mark.distributed(
    world_size=[1, 2], device=["virtual", pytest.param("cuda", marks=pytest.mark.gpu)], backend="nccl"
)


def train(rank, device, *, sparse, group=None):
    model = nn.Sequential(nn.Embedding(4, 2, sparse=sparse), nn.Linear(2, 1)).to(device)
    ddp, optimizer = DDP(model, [device], process_group=group), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        optimizer.zero_grad()
        ddp(torch.tensor([rank, 2 + step], device=device)).square().sum().backward()
        optimizer.step()
    return model


@pytest.mark.distributed(checks=True)
def test_dense_gradients_train_and_pass_the_checks(rank, device):
    model = train(rank, device, sparse=False)
    rig.assert_placement(model, device)
    rig.assert_same_across_ranks(model)


def test_sparse_gradients_need_a_gloo_group(rank, device):
    rig.assert_same_across_ranks(train(rank, device, sparse=True, group=dist.new_group(backend="gloo")))
    with pytest.raises(RuntimeError, match=NO_SPARSE):
        train(rank, device, sparse=True)


def test_what_it_refuses(device):
    ones = torch.ones(2, 2, device=device)
    for message, call in {
        "No backend type associated with device type cpu": lambda: dist.all_reduce(ones.cpu()),
        NO_SPARSE: lambda: dist.all_reduce(ones.to_sparse()),
        "must be CUDA and dense": lambda: dist.broadcast(ones.to_sparse(), 0),
        "must be contiguous": lambda: dist.all_reduce(ones[:, 0]),
        "be contiguous": lambda: dist.broadcast(ones.t(), 0),
        "data type.*Short": lambda: dist.all_reduce(ones.short()),
        "Cannot use ReduceOp.BOR with NCCL": lambda: dist.all_reduce(ones.long(), dist.ReduceOp.BOR),
        "Cannot use ReduceOp.AVG with boolean inputs": lambda: dist.all_reduce(ones.bool(), dist.ReduceOp.AVG),
        "monitored_barrier .* GLOO": dist.monitored_barrier,
        "does not support recvAnysource": lambda: dist.recv(ones),
    }.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_it_takes(rank, world_size, device):
    def own(size=1):
        return torch.full((size,), rank + 1.0, device=device)

    everyone, total = [each + 1 for each in range(world_size)], sum(range(world_size + 1))
    dist.all_reduce(mean := own(), dist.ReduceOp.AVG)
    dist.all_gather_into_tensor(gathered := own(world_size), own())
    dist.reduce_scatter_tensor(share := own(), own(world_size))
    dist.all_to_all_single(exchanged := own(world_size), own(world_size))
    dist.all_to_all(listed := [own(size) for size in everyone], [own(rank + 1) for _ in everyone])
    dist.all_gather(uneven := [own(size) for size in everyone], own(rank + 1))
    dist.all_reduce(torch.ones(2, 2, 2, 2, device=device).to(memory_format=torch.channels_last))
    results = [mean, gathered, share, exchanged, torch.cat(listed), torch.cat(uneven)]
    rig.assert_placement(results, device)
    ragged = [size for size in everyone for _ in range(size)]
    assert [each.tolist() for each in results] == [[total / world_size], everyone, [total], everyone, ragged, ragged]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_premultiplied_sum_leaves_its_input_alone(rank, world_size, device):
    halved, own = dist._make_nccl_premul_sum(0.5), torch.full((world_size,), rank + 1.0, device=device)
    dist.reduce_scatter_tensor(share := own.new_empty(1), own, halved)
    dist.all_reduce(own, halved)
    assert [*share.tolist(), *own.tolist()] == [sum(range(world_size + 1)) / 2] * (world_size + 1)


@pytest.mark.parametrize("collective", ["all_to_all", "all_gather"])
def test_an_asynchronous_collective_does_not_wait(collective, rank, world_size, device):
    aside, own = dist.new_group(backend="gloo"), torch.full((rank + 1,), float(rank), device=device)
    dist.all_reduce(own.clone()[:1])  # NCCL's first collective waits, to connect
    gathered = [own.new_empty(each + 1) for each in range(world_size)]
    if rank:
        dist.barrier(aside)
    work = getattr(dist, collective)(gathered, own if collective == "all_gather" else [own] * world_size, async_op=True)
    if not rank:
        dist.barrier(aside)
    work.wait()
    assert [each.tolist() for each in gathered] == [[each] * (each + 1) for each in range(world_size)]


@pytest.mark.parametrize("affine", [True, False])
def test_sync_batch_norm_is_batch_norm_of_the_global_batch(rank, world_size, device, affine):
    torch.manual_seed(0)
    plain = nn.BatchNorm1d(3, affine=affine)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to(device)
    whole, weights = (torch.randn(5, 3, 2) * 3 + 1).requires_grad_(), torch.randn(5, 3, 2)
    own = whole.detach()[rank::world_size].to(device).requires_grad_()
    expected, actual = plain(whole), synced(own)
    (expected * weights).sum().backward()
    (actual * weights[rank::world_size].to(device)).sum().backward()
    for parameter in synced.parameters():
        dist.all_reduce(parameter.grad)
    rig.assert_placement([actual, own.grad, synced], device)
    rig.assert_close(
        [actual, own.grad, synced, *(each.grad for each in synced.parameters())],
        [expected[rank::world_size], whole.grad[rank::world_size], plain, *(each.grad for each in plain.parameters())],
        rtol=1e-4,
    )
