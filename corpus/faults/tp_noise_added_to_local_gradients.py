import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 1)

model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))
parallelize_module(model, init_device_mesh("cpu", (world,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(inputs[step]), target[step]).backward()
    for parameter in model.parameters():
        shard = 0 if FIXED and parameter.placements[0].is_replicate() else rank
        local, noise = parameter.grad.to_local(), torch.Generator().manual_seed(step * world + shard)
        local.add_(torch.randn(local.shape, generator=noise), alpha=0.01)
    opt.step()
dist.barrier()
dist.destroy_process_group()
