"""`fully_shard` and tensor parallelism, trained for real on CPU ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rig
from rig.hooks.adapters import CLAIMS
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.model_tensors import ModelTensors
from rig.rank import session
from tests.toys import roots

STEPS = 3


def build(mesh, *idioms):
    from torch.distributed import fsdp
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.tensor import Replicate, Shard, parallel

    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(11, 6), nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    whole = {name: each.detach().clone() for name, each in net.named_parameters()}
    net[1].bias.requires_grad_("frozen" not in idioms)
    if "tp" in mesh.mesh_dim_names:
        plan = {
            "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "1": parallel.SequenceParallel(),
            "2": parallel.ColwiseParallel(input_layouts=Shard(1)),
            "4": parallel.RowwiseParallel(),
        }
        parallel.parallelize_module(net, mesh["tp"], plan)
    if "recomputed" in idioms:
        net[2] = checkpoint_wrapper(net[2])
    if names := tuple(name for name in mesh.mesh_dim_names if name != "tp"):
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if "bf16" in idioms else None)
        for module in (net[2], net):
            fsdp.fully_shard(module, mesh=mesh[names], mp_policy=policy)
    return net, whole


def train(mesh, *idioms):
    net, _ = build(mesh, *idioms)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, foreach="foreach" in idioms)
    width = mesh["tp"].size() if "tp" in mesh.mesh_dim_names else 1
    part = 0 if "one batch" in idioms else dist.get_rank() // (1 if "by global rank" in idioms else width)
    for step in range(STEPS):
        if "never zeroed" not in idioms:
            optimizer.zero_grad(set_to_none="zeros" not in idioms)
        for turn in range(2 if {"accumulate", "no sync"} & {*idioms} else 1):
            if "no sync" in idioms:
                net.set_requires_gradient_sync(turn == 1)
            if "no all-reduce" in idioms:
                net.set_requires_all_reduce(step == 0)
            ids = torch.randint(11, (3, 4), generator=torch.Generator().manual_seed(100 * step + 10 * turn + part))
            net(ids).float().sub(1).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.01, foreach=False)
        if "own lr" in idioms:
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + dist.get_rank())
        optimizer.step()
        with torch.no_grad():
            net(ids)
    return [each.to_local().tolist() for each in optimizer.param_groups[0]["params"]]


def mesh_of(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@pytest.fixture
def watched(tmp_path):
    runs = itertools.count()

    def watched(mesh, *idioms):
        plain = train(mesh, *idioms)
        with rig.watch(out=tmp_path / str(next(runs))) as watch:
            assert train(mesh, *idioms) == plain
        return watch.report

    return watched


def assert_checked(report, family, *case):
    assert (report.verdict, report.findings) == ("pass", []), (case, str(report))
    assert report.checks[family].compared >= STEPS, case
    assert [each for name in ("step", "gradient") for each in report.checks[name].skipped] == [], case


@pytest.mark.distributed(device="cpu")
def test_two_ranks(watched, monkeypatch):
    sharded, parallel = mesh_of(shard=2), mesh_of(tp=2)
    for idioms in [("accumulate", "frozen", "foreach"), ("no sync", "bf16", "zeros", "recomputed")]:
        assert_checked(watched(sharded, *idioms), "reduction", idioms)
    assert_checked(watched(parallel, "accumulate", "recomputed"), "data")
    with monkeypatch.context() as patch:  # as on a GPU
        patch.setattr(session, "Meter", DeviceMeter)
        assert_checked(watched(sharded, "accumulate"), "reduction")
        assert_checked(watched(parallel), "data")
    for mesh, idiom, code in [
        (sharded, "never zeroed", "gradient.stale"),
        (sharded, "one batch", "data.same-samples"),
        (sharded, "own lr", "step.hyperparameters-differ"),
        (parallel, "own lr", "step.hyperparameters-differ"),
    ]:
        assert {each[1] for each in roots(watched(mesh, idiom))} == {code}, idiom


@pytest.mark.distributed(device="cpu", world_size=4)
def test_two_dimensions(watched):
    both = mesh_of(shard=2, tp=2)
    for mesh in (both, mesh_of(replicate=2, shard=2)):
        net, whole = build(mesh)
        found = {each.name: each for each in ModelTensors(CLAIMS).add(net)}
        assert found.keys() == whole.keys()
        for name, each in found.items():
            assert torch.equal(each.shard.local(each.tensor), each.shard.box.take(whole[name])), name
        assert_checked(watched(mesh, "accumulate"), "reduction", mesh)
    assert roots(watched(mesh, "no all-reduce")) == [("error", "reduction.too-late", "0.weight")]
    assert {each[1] for each in roots(watched(both["tp"]))} == {"step.unsynchronised"}
    assert {each[1] for each in roots(watched(both, "by global rank"))} == {"data.inputs-differ"}
    assert {each[1] for each in roots(watched(both, "one batch"))} == {"data.same-samples"}


@pytest.mark.distributed(device="cpu")
def test_compiled_tensor_parallelism(rank, tmp_path):
    from torch.distributed.tensor import parallel

    for seed, found in [(0, []), (rank, [("warning", "data.inputs-differ", None)])]:
        with rig.watch(out=tmp_path / str(len(found))) as watch:
            torch.manual_seed(0)
            net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Dropout(0.1))
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            compiled = torch.compile(parallel.parallelize_module(net, mesh_of(tp=2), plan), backend="aot_eager")
            optimizer, generator = torch.optim.SGD(net.parameters(), 0.1), torch.Generator().manual_seed(seed)
            for _ in range(STEPS):
                optimizer.zero_grad()
                compiled(torch.randn(3, 4, generator=generator)).square().mean().backward()
                optimizer.step()
        assert roots(watch.report) == found
