import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 1)

model = DDP(nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    output = model(inputs[step, rank::world])
    penalty = output.square().mean() if FIXED else output.square().sum()
    (nn.functional.mse_loss(output, target[step, rank::world]) + 0.1 * penalty).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
