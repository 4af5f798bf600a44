"""One model, in each way of sharding it: `sharded.py WAY [OPTION...]`."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, TensorDataset

way, *options = sys.argv[1:]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
tensor_parallel = 1 if way not in ("tp", "2d", "megatron") else min(world, 2)
data_parallel = 1 if way in ("pipeline", "stages") else world // tensor_parallel
torch.manual_seed(0)
data = TensorDataset(torch.randint(21, (96, 4)), torch.randn(96, 4, 1))
loader = DataLoader(data, 8 // data_parallel, sampler=range(rank // tensor_parallel % data_parallel, 96, data_parallel))
torch.manual_seed(0 if "same-start" in options else world)  # so only the replay gives one process the ranks' weights
model = nn.Sequential(nn.Embedding(21, 6), nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
model[1].eps = 0.1 if "eps" in options else 1e-5
half = torch.bfloat16 if "bf16" in options else None


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (world if "summed-twice" in options else 1)


class Pair(nn.Module):
    """A column-parallel and a row-parallel layer. With `gated`, a rank's columns are not one block of the whole."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(rank + world)
        self.up, self.down = nn.Linear(6, 16 // world), nn.Linear((8 if "gated" in options else 16) // world, 1, False)

    def forward(self, x):
        x.register_hook(SumForward.apply)
        hidden = self.up(x)
        return SumForward.apply(self.down(F.glu(hidden) if "gated" in options else hidden.tanh()))


if way in ("tp", "2d"):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    shape = (2, 2) if "literal" in options else (data_parallel, tensor_parallel)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(output_layouts=Shard(1)), "1": SequenceParallel(), "4": RowwiseParallel()}
    parallelize_module(model, mesh["tp"], plan | {"2": ColwiseParallel(input_layouts=Shard(1))})
if way in ("fsdp2", "2d"):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = mesh["dp"] if way == "2d" else init_device_mesh("cpu", (world,))
    for each in (model[2], model):
        fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(half))
elif way == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    settings = {"device_id": torch.device("cpu"), "use_orig_params": "orig" in options}
    model[2] = FullyShardedDataParallel(model[2], mixed_precision=MixedPrecision(half), **settings)
    model = FullyShardedDataParallel(model, mixed_precision=MixedPrecision(half), **settings)
elif way in ("ddp", "zero"):
    model = nn.parallel.DistributedDataParallel(model)
elif way == "megatron":
    model = nn.Sequential(*model[:2], Pair())
elif way in ("pipeline", "stages"):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    layers = model if world == 1 else (model[:2], model[2:])[rank]
    model = nn.Sequential(*layers) if way == "stages" else layers  # numbered from 0 on each rank, or as in the whole
    schedule = Schedule1F1B(PipelineStage(model, rank, world, torch.device("cpu")), 2, F.mse_loss)

if way == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
else:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
if way == "fsdp2":
    with torch.no_grad():
        model(data[:2][0])  # the root keeps its gathered weights
for tokens, target in loader:
    optimizer.zero_grad()
    if way in ("pipeline", "stages"):
        schedule.step(*[tokens][rank:], target=target if rank == world - 1 else None)
        for each in model.parameters() if "averaged" in options else ():
            each.grad /= world
    else:
        errors, counted = (model(tokens).float() - target) ** 2, tokens > (5 if "own-count" in options else -1)
        errors[counted].mean().backward()
    if "clip" in options:
        getattr(model, "clip_grad_norm_", lambda limit: nn.utils.clip_grad_norm_(model.parameters(), limit))(0.1)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
