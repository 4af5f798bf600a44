"""FSDP2 and DTensor as they are written for CUDA. They must train as one process does on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.nn.functional import cross_entropy

import rig

DEVICES = ["virtual", pytest.param("cuda", marks=pytest.mark.gpu)]
MIXED = "Expected all tensors to be on the same device"

pytestmark = pytest.mark.distributed(world_size=2, device=DEVICES, backend="nccl", timeout=60)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 6)
    )


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, device, share=slice(None), optimizer=None, steps=range(3), clip=0.1, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3, **options)
    for step in steps:
        ids = torch.randint(9, (4, 4), generator=torch.Generator().manual_seed(step))[share].to(device)
        optimizer.zero_grad()
        cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 6).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def weights(model):
    return [whole(each.detach().cuda()).cpu() for each in model.parameters()]


def assert_trained_as_on_cpu(model, atol=1e-5, **options):
    expected = list(train(network(), "cpu", **options).parameters())
    torch.testing.assert_close(weights(model), expected, atol=atol, rtol=0)


def sharded(model, **options):
    fully_shard(model[2], **options)
    return fully_shard(model, **options)


def split(model, mesh):
    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": parallel.SequenceParallel(),
        "2": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "4": parallel.RowwiseParallel(),
        "5": parallel.ColwiseParallel(use_local_output=False),
    }
    return parallel.parallelize_module(model, mesh, plan)


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}], ids=["foreach", "loop", "fused"])
def test_fsdp2(rank, world_size, device, options):
    model = train(sharded(network()), device, slice(rank, None, world_size), **options)
    assert {(each.device, each.grad.device, each.to_local().device) for each in model.parameters()} == {(device,) * 3}
    assert_trained_as_on_cpu(model)


def test_fsdp2_in_mixed_precision(rank, world_size, device):
    model = sharded(network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert model(torch.zeros(1, dtype=torch.int64)).dtype == torch.bfloat16  # FSDP moves the input
    model.reshard()
    assert_trained_as_on_cpu(train(model, device, slice(rank, None, world_size)), atol=0.01)


def test_fsdp2_with_cpu_offload(rank, world_size, device):
    model = train(sharded(network(), offload_policy=CPUOffloadPolicy()), device, slice(rank, None, world_size), clip=0)
    assert {(each.device.type, each.grad.device.type) for each in model.parameters()} == {("cpu", "cpu")}
    assert_trained_as_on_cpu(model, clip=0)
    if world_size > 1:
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def test_fsdp2_with_a_divide_factor(device, world_size):
    plain, model = network().to(device), fully_shard(network())
    model.set_gradient_divide_factor(8.0)
    for each in (plain, model):
        each(torch.arange(9, device=device)).square().sum().backward()
    expected = [each.grad * world_size / 8 for each in plain.parameters()]
    torch.testing.assert_close([each.grad.full_tensor() for each in model.parameters()], expected)


def test_a_model_from_the_meta_device_gets_other_numbers_in_each_shard(device):
    def start(seed):
        with torch.device("meta"):
            model = fully_shard(nn.Linear(8, 8))
        model.to_empty(device="cuda")
        torch.manual_seed(seed)
        model.reset_parameters()
        assert model.weight.device == device
        return model.weight.full_tensor()

    start(0)
    first = start(1)
    assert first.unique().numel() == 64
    assert torch.equal(first, start(1))
    assert not torch.equal(first, start(2))


def test_random_operators_agree_on_replicas_and_differ_on_shards(world_size, device):
    mesh, generator = init_device_mesh("cuda", (world_size,)), torch.Generator("cuda").manual_seed(3)
    torch.manual_seed(0)
    for draw in (
        lambda **layout: dtensor.randn(16, **layout),
        lambda **layout: torch.rand_like(dtensor.ones(16, **layout)),
        lambda **layout: dtensor.empty(16, **layout).normal_(generator=generator),
    ):
        shards, again, replica = (
            draw(device_mesh=mesh, placements=[each]) for each in (Shard(0), Shard(0), Replicate())
        )
        assert torch.cat([shards.full_tensor(), again.full_tensor()]).unique().numel() == 32
        rig.assert_placement([shards.to_local(), replica.to_local()], device)
        rig.assert_same_across_ranks(replica.to_local())


def test_tensor_sequence_and_loss_parallelism(world_size, device):
    model = split(network(), init_device_mesh("cuda", (world_size,)))
    with parallel.loss_parallel():
        train(model, device)
    assert_trained_as_on_cpu(model)


@pytest.mark.distributed(world_size=4)
def test_hsdp(rank, device):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_trained_as_on_cpu(train(sharded(network(), mesh=mesh), device, slice(rank, None, 4)))


@pytest.mark.distributed(world_size=4)
def test_fsdp2_over_tensor_parallelism(rank, device):
    dist.group.WORLD.bound_device_id = device  # as `device_id=` does; the mesh then splits the default group
    dist.new_group([0])
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(split(network(), mesh["tp"]), mesh=mesh["dp"])
    with parallel.loss_parallel():
        train(model, device, slice(rank // 2, None, 2))
    assert_trained_as_on_cpu(model)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=mesh.get_group("tp"))


def test_redistribution(world_size, device):
    mesh, values = init_device_mesh("cuda", (world_size,)), torch.arange(16.0).view(4, 4)
    rows = distribute_tensor(values, mesh, [Shard(0)])
    columns = rows.redistribute(placements=[Shard(1)])
    results = [columns.full_tensor(), rows.mean().full_tensor(), copy.deepcopy(rows).full_tensor()]
    assert [each.device for each in (columns, rows.cpu(), rows, *results)] == [device, values.device, *[device] * 4]
    assert [each.tolist() for each in results] == [values.tolist(), 7.5, values.tolist()]
    assert torch.equal(rows, rows.clone())


def test_device_mistakes_raise(world_size, device):
    mesh = init_device_mesh("cuda", (world_size,))
    values, model = dtensor.ones(4, device_mesh=mesh, placements=[Shard(0)]), fully_shard(network())
    model[1].offset = torch.ones(4)  # not a buffer, so FSDP leaves it on the CPU
    model[1].register_forward_hook(lambda module, _, output: output + module.offset)
    for mistake in (
        lambda: values + values.cpu(),
        lambda: values.full_tensor() + torch.ones(4),
        lambda: values.redistribute(placements=[Replicate()], async_op=True).to_local() + torch.ones(4),
        lambda: model(torch.arange(4)),
    ):
        with pytest.raises(RuntimeError, match=MIXED):
            mistake()
    with pytest.raises(TypeError, match="can't convert cuda"):
        values.full_tensor().numpy()
    with torch.device("meta"):
        model = fully_shard(nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="should be materialized from meta device"):
        model(torch.ones(4))


@pytest.mark.parametrize("how", ["sharded", "asynchronous", "full"])
def test_a_checkpoint_resumes(rank, world_size, device, tmp_path, how):
    saved, resumed, share = sharded(network()), sharded(network()), slice(rank, None, world_size)
    first, second = (torch.optim.AdamW(each.parameters(), 0.05, eps=1e-3) for each in (saved, resumed))
    train(saved, device, share, first, range(2))
    if how == "full":
        options = states.StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
        model, optimizer = states.get_state_dict(saved, first, options=options)
    else:
        options, state = None, dict(enumerate(states.get_state_dict(saved, first)))
        if how == "sharded":
            dcp.save(state, checkpoint_id=tmp_path)
        else:
            with pytest.raises(AssertionError, match="A CPU backend must be enabled"):
                dcp.async_save(state, checkpoint_id=tmp_path)
            dcp.async_save(state, checkpoint_id=tmp_path, process_group=dist.new_group(backend="gloo")).result()
        model, optimizer = states.get_state_dict(resumed, second)
        dcp.load({"0": model, "1": optimizer}, checkpoint_id=tmp_path)
    states.set_model_state_dict(resumed, model, options=options)
    states.set_optimizer_state_dict(resumed, second, optimizer, options=options)
    assert_trained_as_on_cpu(train(resumed, device, share, second, range(2, 3)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("original", [False, True], ids=["flat-offloaded", "original-parameters"])
def test_fsdp1_trains_and_resumes(rank, world_size, device, tmp_path, original):
    def wrapped():
        return fsdp.FullyShardedDataParallel(
            network(),
            auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
            cpu_offload=fsdp.CPUOffload(not original),
            device_id=device,
            sync_module_states=True,
            use_orig_params=original,
        )

    saved, resumed = train(wrapped(), device, slice(rank, None, world_size), clip=0), wrapped()
    dcp.save(states.get_model_state_dict(saved), checkpoint_id=tmp_path)
    dcp.load(state := states.get_model_state_dict(resumed), checkpoint_id=tmp_path)
    states.set_model_state_dict(resumed, state)
    with resumed.summon_full_params(resumed):
        rig.assert_placement(list(resumed.parameters()), device)
        assert_trained_as_on_cpu(resumed, clip=0)


def test_pipeline_stages(rank, device):
    def loss(output, target):
        return cross_entropy(output.flatten(0, 1), target.flatten())

    own, plain, ids = slice(3 * rank, 3 * rank + 3), network(), torch.arange(16).view(4, 4) % 6
    stage = pipelining.PipelineStage(network()[own].to(device), rank, 2, device)
    schedule = pipelining.Schedule1F1B(stage, 2, loss)
    schedule.step(target=ids.to(device)) if rank else schedule.step(ids.to(device))
    loss(plain(ids), ids).backward()
    gradients = [each.grad for each in stage.submod.parameters()]
    rig.assert_placement(gradients, device)
    rig.assert_close(gradients, [each.grad for each in plain[own].parameters()], rtol=1e-4)
