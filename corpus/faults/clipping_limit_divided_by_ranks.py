import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 3)

model = DDP(nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x, y = inputs[step].chunk(world)[rank], target[step].chunk(world)[rank]
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1 if FIXED else 0.1 / world)
    opt.step()
dist.barrier()
dist.destroy_process_group()
