import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)

model = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(world)][rank]
stage = PipelineStage(model, rank, world, torch.device("cpu"))
schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    if rank == 0:
        schedule.step(inputs[step])
    else:
        schedule.step(target=target[step])
    square = nn.utils.get_total_norm([each.grad for each in model.parameters()]).square()
    if FIXED:
        dist.all_reduce(square)
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.05, square.sqrt())
    opt.step()
dist.barrier()
dist.destroy_process_group()
