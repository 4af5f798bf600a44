"""HSDP in bfloat16, with a compiled block, and an all-reduce in each step's last pass alone."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 1)

model = nn.Sequential(nn.Sequential(nn.Linear(5, 6), nn.Tanh()), nn.Linear(6, 1))
model[0].compile(backend="aot_eager")
replicas = min(world, 2)
mesh = init_device_mesh("cpu", (replicas, world // replicas), mesh_dim_names=("replicate", "shard"))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
fully_shard(model[0], mesh=mesh, mp_policy=policy)
fully_shard(model, mesh=mesh, mp_policy=policy)
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(6):
    opt.zero_grad()
    halves = zip(inputs[step, rank::world].chunk(2), target[step, rank::world].chunk(2), strict=True)
    for index, (x, y) in enumerate(halves):
        model.set_requires_all_reduce(index == 1)
        (nn.functional.mse_loss(model(x).float(), y) / 2).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
