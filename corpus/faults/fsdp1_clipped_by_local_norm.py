import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)

model = FullyShardedDataParallel(
    nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), device_id=torch.device("cpu")
)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(inputs[step, rank::world]), target[step, rank::world]).backward()
    if FIXED:
        model.clip_grad_norm_(0.05)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    opt.step()
dist.barrier()
dist.destroy_process_group()
