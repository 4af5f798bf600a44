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
inputs, target = torch.randn(6, 8, 50), torch.randn(6, 8, 1)

model = DDP(nn.Linear(50, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(inputs[step, rank::world]), target[step, rank::world])
    loss.backward()
    opt.step()
    if step == 2 and (FIXED or rank == 0):
        dist.all_reduce(total := loss.detach())
        print(total / world)
dist.barrier()
dist.destroy_process_group()
