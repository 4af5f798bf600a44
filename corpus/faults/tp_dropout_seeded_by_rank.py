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

model = nn.Sequential(nn.Dropout(0.3), nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))
parallelize_module(model, init_device_mesh("cpu", (world,)), {"1": ColwiseParallel(), "3": RowwiseParallel()})
opt = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 if FIXED else 1 + rank)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(inputs[step]), target[step]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
