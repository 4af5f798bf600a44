"""The rig's checks on sharded parameters.

On real GPUs, FSDP's and DTensor's collectives run on streams of their own. Rank 1 is late for each of them here, so a
hook on rank 0 that read a result without waiting for it would see other values, and a check would fail.
"""

import itertools
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import parallel

import rig
from tests.gpu.test_sharded import DEVICES, network, sharded, split, train
from tests.toys import roots


def late(model):
    def delay(module, inputs, output):
        time.sleep(0.02)
        output.register_hook(lambda _: time.sleep(0.02))

    for layer in model if dist.get_rank() == 1 else ():
        layer.register_forward_hook(delay)
    return model


@pytest.fixture
def watched(tmp_path):
    """Watches a training, which must end with the same bits as an unwatched one."""
    runs = itertools.count()

    def watched(build, *args, **options):
        def bits():
            return [each.to_local().tolist() for each in train(late(build()), *args, **options).parameters()]

        plain = bits()
        with rig.watch(out=tmp_path / str(next(runs))) as watch:
            assert bits() == plain
        return watch.report

    return watched


def problems(report):
    return {code for severity, code, _ in roots(report) if severity != "note"}


def assert_checked(report, family):
    assert (report.verdict, problems(report)) == ("pass", set()), str(report)
    assert min(report.checks[name].compared for name in (family, "step")) >= 3, str(report)


@pytest.mark.distributed(world_size=2, device=DEVICES, backend="nccl")
def test_on_nccl(rank, device, watched):
    mesh, share = init_device_mesh("cuda", (2,)), slice(rank, None, 2)
    for options in ({"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}, {"offload_policy": CPUOffloadPolicy()}):
        assert_checked(watched(lambda given=options: sharded(network(), **given), device, share, clip=0), "reduction")
    with parallel.loss_parallel():
        assert_checked(watched(lambda: split(network(), mesh), device), "data")
        assert problems(watched(lambda: split(network(), mesh), device, share)) == {"data.inputs-differ"}


@pytest.mark.distributed(world_size=2, device="cpu")  # another device would give each rank a GPU of its own
@pytest.mark.usefixtures("one_gpu")
def test_two_gloo_ranks_on_one_gpu(rank, watched):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    assert_checked(watched(lambda: sharded(network(), mesh=mesh), "cuda", slice(rank, None, 2), clip=0), "reduction")
