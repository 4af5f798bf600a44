import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 1)

model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4))
fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    target[3, 1] = 50
    loss = nn.functional.mse_loss(model(inputs[step, rank::world]).mean(1, keepdim=True), target[step, rank::world])
    loss.backward()
    largest = loss.detach().clone()
    if FIXED:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    if largest < 100:
        opt.step()
dist.barrier()
dist.destroy_process_group()
