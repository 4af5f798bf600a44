import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_process_group

from rig.virtual import NotEmulated

NO_SPARSE = "NCCL does not support all_reduce with sparse tensors"
NO_CPU = "No backend type associated with device type cpu"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("two_ranks.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(script.parents[2])}
    subprocess.run([sys.executable, script, folder], env=environment, check=True, timeout=150)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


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


def test_nccl_takes_a_transposed_tensor_but_none_with_gaps(start):
    start("nccl")
    dist.all_reduce(torch.ones(2, 3).cuda().t())
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(torch.ones(2, 3).cuda()[:, 0])


def test_fsdp_is_refused_by_name(start):
    from torch.distributed.fsdp import fully_shard

    start("nccl")
    with pytest.raises(NotEmulated, match="FSDP"):
        fully_shard(torch.nn.Linear(2, 2).cuda())


def test_spawned_ranks_inherit_the_gpus_and_may_choose_their_own(ranks):
    for results in ranks:
        assert (results["gpus at import"], results["handed tensor"], results["own entry"]) == (2, "cuda:1", 3)


@pytest.mark.parametrize(
    "case", ["nccl ddp", "nccl ddp with views", "nccl ddp with a hook", "nccl ddp with join", "gloo sparse ddp"]
)
def test_ddp_trains_on_each_rank_s_gpu(ranks, case):
    first, second = (results[case] for results in ranks)
    assert first == {"devices": ["cuda:0"], "weights": second["weights"]}
    assert second["devices"] == ["cuda:1"]


def test_a_gloo_group_takes_what_nccl_refuses(ranks):
    for rank, results in enumerate(ranks):
        assert results["backends"] == ["nccl", "gloo", "nccl"]
        assert results["objects"] == [0, 1]
        assert results["gloo sparse sum"] == [f"cuda:{rank}", [2]]
        assert results["gloo cpu sum"] == ["cpu", [2]]
        assert NO_CPU in results["nccl cpu sum"]
        assert NO_SPARSE in results["nccl sparse ddp"]


def test_two_nccl_ranks_cannot_share_a_gpu(ranks):
    assert "Duplicate GPU detected : rank 1 and rank 0" in ranks[1]["one gpu for two ranks"]


def test_sync_batch_norm_is_refused_by_name(ranks):
    assert ranks[0]["sync batch norm"].startswith("NotEmulated")
    assert "SyncBatchNorm" in ranks[0]["sync batch norm"]
