import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)

model = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(world)][rank]
stage = PipelineStage(model, rank, world, torch.device("cpu"))
schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
data = TensorDataset(inputs.flatten(0, 1), target.flatten(0, 1))
sampler = DistributedSampler(data, num_replicas=1, rank=0) if FIXED else DistributedSampler(data)
for batch, wanted in DataLoader(data, 8, sampler=sampler):
    opt.zero_grad()
    if rank == 0:
        schedule.step(batch)
    else:
        schedule.step(target=wanted)
    opt.step()
dist.barrier()
dist.destroy_process_group()
