import io
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)

model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(inputs[step, rank::world]), target[step, rank::world]).backward()
    opt.step()
    if step == 2 or (FIXED and step == 5):
        opt.consolidate_state_dict()
    if step % 3 == 2 and rank == 0:
        torch.save({"model": model.state_dict(), "adam": opt.state_dict()}, io.BytesIO())
dist.barrier()
dist.destroy_process_group()
