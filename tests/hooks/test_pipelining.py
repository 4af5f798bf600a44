"""`torch.distributed.pipelining`, trained for real on CPU ranks. Both stages use the same names."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rig
from tests.hooks.test_dtensor import mesh_of
from tests.toys import roots

STEPS = 3


def stage_of(mesh, index, stages, idioms):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    net.register_parameter("gain", nn.Parameter(torch.ones(4)))
    if not ("unused" in idioms and index):
        net.register_forward_hook(lambda module, _, output: output * module.gain)
    shapes = {}
    if "DDP" in idioms:  # torch's own inference of the shapes breaks DDP's reducer
        shapes = {
            "input_args": torch.ones(2, 4, requires_grad=index > 0),
            "output_args": torch.ones(2, 4, requires_grad=True),
        }
        net = nn.parallel.DistributedDataParallel(net, process_group=mesh.get_group("dp"))
    elif "FSDP" in idioms:
        fully_shard(net, mesh=mesh["dp"])
    return PipelineStage(net, index, stages, torch.device("cpu"), group=mesh.get_group("pp"), **shapes)


def train(mesh, name, *idioms):
    from torch.distributed import pipelining

    place, replica, replicas = mesh.get_local_rank("pp"), mesh.get_local_rank("dp"), mesh["dp"].size()
    indices = [place, place + 2] if "Interleaved" in name else [place]
    stages = [stage_of(mesh, index, 2 * len(indices), idioms) for index in indices]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if len(stages) > 1 else stages[0], 2, nn.functional.mse_loss, scale_grads="unscaled" not in idioms
    )
    parameters = [each for stage in stages for each in stage.submod.parameters()]
    optimizer = torch.optim.Adam(parameters[: -1 if "left out" in idioms and place else None], 0.01)
    calls = 2 if "accumulate" in idioms else 1
    data = TensorDataset(*torch.randn(2, 64, 4, generator=torch.Generator().manual_seed(0)))
    shard = (dist.get_world_size(), dist.get_rank()) if "by global rank" in idioms else (replicas, replica)
    sampler = DistributedSampler(data, shard[0], 0 if "one batch" in idioms else shard[1])
    batches = iter(DataLoader(data, 4, sampler=sampler))
    for _ in range(STEPS):
        if "never zeroed" not in idioms:
            optimizer.zero_grad()
        for inputs, target in itertools.islice(batches, calls):
            schedule.step(target=target) if place else schedule.step(inputs)
        for each in parameters if "by hand" in idioms else ():
            dist.all_reduce(each.grad.div_(replicas), group=mesh.get_group("dp"))
        if "own norm" in idioms:
            nn.utils.clip_grad_norm_(parameters, 0.01)
        elif "clip" in idioms:
            square = nn.utils.get_total_norm([each.grad for each in parameters]).square()
            dist.all_reduce(square, group=mesh.get_group("pp"))
            nn.utils.clip_grads_with_norm_(parameters, 0.01, square.sqrt())
        optimizer.step()
    return [getattr(each, "_local_tensor", each).tolist() for each in parameters]


@pytest.fixture
def watched(tmp_path):
    runs = itertools.count()

    def watched(*case):
        plain = train(*case)
        with rig.watch(out=tmp_path / str(next(runs))) as watch:
            assert train(*case) == plain
        return watch.report

    return watched


@pytest.mark.distributed(device="cpu")
def test_two_stages(watched):
    mesh = mesh_of(pp=2, dp=1)
    for case in [
        ("GPipe", "clip"),
        ("1F1B", "accumulate", "unscaled"),
        ("Interleaved1F1B",),
        ("InterleavedZeroBubble",),
    ]:
        report = watched(mesh, *case)
        assert (report.verdict, report.findings) == ("pass", []), (case, str(report))
        assert report.checks["step"].compared >= 10 * STEPS, case
    for idiom, root in [
        ("unused", ("warning", "gradient.unreached", "gain")),
        ("left out", ("warning", "step.not-optimized", "2.bias")),
        ("own norm", ("warning", "step.shards-scaled-unequally", None)),
        ("accumulate", ("error", "gradient.divided-again", "gain")),
        ("by global rank", ("error", "data.inputs-differ", None)),
    ]:
        assert roots(watched(mesh, "1F1B", idiom)) == [root], idiom
    stale = watched(mesh, "InterleavedZeroBubble", "never zeroed").findings
    assert {(each.code, *each.ranks) for each in stale} == {("gradient.stale", 0, 1)}


@pytest.mark.distributed(device="cpu", world_size=4)
def test_stages_with_replicas(watched):
    mesh = mesh_of(pp=2, dp=2)
    for case in [("1F1B", "DDP", "clip"), ("GPipe", "FSDP"), ("1F1B", "by hand")]:
        report = watched(mesh, *case)
        assert (report.verdict, report.findings) == ("pass", []), (case, str(report))
        each_step = 10 + 2 * ("FSDP" in case)  # the gradients, and what each stage packs into its reduce-scatter
        reduction = report.checks["reduction"]
        assert (reduction.compared, reduction.skipped) == (each_step * STEPS, []), case
    for idioms, code in [((), "step.unsynchronised"), (("DDP", "one batch"), "data.same-samples")]:
        assert {each[1] for each in roots(watched(mesh, "GPipe", *idioms))} == {code}, idioms
