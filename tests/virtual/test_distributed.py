import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_process_group
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP

import rig
from rig.virtual import device_of, suspended

NO_SPARSE = "NCCL does not support all_reduce with sparse tensors"
NO_CPU = "No backend type associated with device type cpu"
SPAWNING = """
import torch
from rig.virtual import device_of, virtual_gpus

GPUS_AT_IMPORT = torch.cuda.device_count()

def main(rank, handed):
    seen = GPUS_AT_IMPORT, device_of(handed)
    with virtual_gpus(3):
        print(*seen, torch.cuda.device_count())

if __name__ == "__main__":
    with virtual_gpus(2):
        torch.multiprocessing.spawn(main, (torch.ones(1).cuda(1),))
"""

two_nccl_ranks = pytest.mark.distributed(world_size=2, device="virtual", backend="nccl")


@pytest.fixture
def start(gpus, tmp_path, monkeypatch):
    """Starts a group of one rank in place of the last."""

    def stop():
        if dist.is_initialized():
            dist.destroy_process_group()

    def start(backend, **options):
        stop()
        init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it
    yield start
    stop()


def refusal(tensor, group=None):
    try:
        dist.all_reduce(tensor, group=group)
    except RuntimeError as error:
        return str(error).partition(".")[0]
    return None


def refusals(group=None):
    return [refusal(t, group) for t in (torch.ones(1), torch.ones(1).cuda(), torch.ones(1).cuda().to_sparse())]


def test_each_back_end_refuses_its_own_things_one_after_another(start):
    for backend, name, expected in [
        ("nccl", "nccl", [NO_CPU, None, NO_SPARSE]),
        ("gloo", "gloo", [None, None, None]),
        (None, "nccl", [NO_CPU, None, NO_SPARSE]),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", [None, None, NO_SPARSE]),
        ("NCCL", "nccl", [NO_CPU, None, NO_SPARSE]),
    ]:
        start(backend)
        dist.barrier(device_ids=[0])
        assert (dist.get_backend(), refusals()) == (name, expected)


def test_an_nccl_group_beside_a_gloo_world(start):
    start("gloo", device_id=1)
    group = dist.new_group(backend="nccl")
    dist.barrier(group)
    assert str(group.bound_device_id) == "cuda:1"
    assert (dist.get_backend(group), refusals(group)) == ("nccl", [NO_CPU, None, NO_SPARSE])
    assert (dist.get_backend(), refusals()) == ("gloo", [None, None, None])


@pytest.mark.slow
def test_spawned_processes_inherit_the_gpus_and_may_choose_their_own(tmp_path):
    (tmp_path / "spawning.py").write_text(SPAWNING)
    assert subprocess.check_output([sys.executable, tmp_path / "spawning.py"], text=True) == "2 cuda:1 3\n"


def train(rank, *, sparse=False, group=None, hook=None, steps=3, **options):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Embedding(4, 2, sparse=sparse), nn.BatchNorm1d(2), nn.Linear(2, 1)).cuda()
    ddp = DDP(model, device_ids=[rank], process_group=group, **options)
    if hook:
        ddp.register_comm_hook(group, hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Join([ddp], enable=steps != 3):
        for _ in range(steps):
            optimizer.zero_grad()
            ddp(torch.tensor([rank, 2, 3])).square().sum().backward()
            with suspended():
                assert {device_of(parameter.grad) for parameter in model.parameters()} == {f"cuda:{rank}"}
            optimizer.step()
    return model


@two_nccl_ranks
@pytest.mark.parametrize("case", ["plain", "views", "hook", "bf16 hook", "options", "join", "sparse over gloo"])
def test_ddp_trains_on_each_rank_s_gpu(rank, case):
    options = {
        "plain": {},
        "views": {"gradient_as_bucket_view": True, "find_unused_parameters": True},
        "hook": {"hook": default_hooks.fp16_compress_hook},
        "bf16 hook": {"hook": default_hooks.bf16_compress_hook},
        "options": {"group": dist.new_group(pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))},
        "join": {"hook": default_hooks.allreduce_hook, "steps": 1 + 3 * rank},
        "sparse over gloo": {"sparse": True, "group": dist.new_group(backend="gloo")},
    }
    rig.assert_same_across_ranks(train(rank, **options[case]))


@two_nccl_ranks
def test_a_gloo_group_takes_what_nccl_refuses(rank):
    gloo, objects = dist.new_group(backend="gloo"), [None, None]
    assert [dist.get_backend(group) for group in (None, gloo, dist.new_group())] == ["nccl", "gloo", "nccl"]
    dist.all_gather_object(objects, rank)
    assert objects == [0, 1]
    for tensor, device in ((torch.ones(1).cuda().to_sparse(), f"cuda:{rank}"), (torch.ones(1), "cpu")):
        dist.all_reduce(tensor, group=gloo)
        assert (device_of(tensor), tensor.to_dense().tolist()) == (device, [2])
    assert refusal(torch.ones(1)) == NO_CPU
    with pytest.raises(RuntimeError, match=NO_SPARSE):
        train(rank, sparse=True)


@two_nccl_ranks
def test_two_nccl_ranks_cannot_share_a_gpu(rank):
    """Rank 0 claims the GPU first, by a send that nobody receives, since its peer's error would leave a sum waiting."""
    group, tensor = dist.new_group(), torch.ones(1, device="cuda:0")
    _pending = dist.isend(tensor, 1, group) if rank == 0 else None
    dist.barrier()
    if rank == 1:
        with pytest.raises(Exception, match="Duplicate GPU detected : rank 1 and rank 0"):
            dist.recv(tensor, 0, group)


FREES_DDP_LAST = """
import faulthandler, torch, torch.distributed as dist
from rig.virtual import virtual_gpus

with virtual_gpus(1):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
    faulthandler.dump_traceback_later(30, exit=True)
    for tensor in [torch.ones(1 << 20, device="cuda") for _ in range(32)]:
        dist.all_gather([torch.empty_like(tensor)], tensor, async_op=True)
    dist.destroy_process_group()
    del model
"""


@pytest.mark.slow
def test_freeing_ddp_while_gloo_still_works_does_not_deadlock(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert subprocess.run([sys.executable, "-c", FREES_DDP_LAST], check=False).returncode == 0
