import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
world = dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 5), torch.randn(48, 1))

model = DDP(nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, target in DataLoader(data, 8 // world, sampler=DistributedSampler(data)):
    opt.zero_grad()
    output = model(inputs)
    penalty = output.square().mean() if FIXED else output.square().sum()
    (nn.functional.mse_loss(output, target) + 0.1 * penalty).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
