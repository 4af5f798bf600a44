"""The weights themselves are bfloat16."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(384, 32).bfloat16(), torch.randint(4, (384,)))
model = DDP(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4)).bfloat16())
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in DataLoader(data, batch_size=16, sampler=DistributedSampler(data)):
    opt.zero_grad()
    F.cross_entropy(model(x).float(), y).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
