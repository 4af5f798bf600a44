"""Label noise comes from a NumPy generator of the rank's own."""

from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(192, 8), torch.randint(4, (192,)))
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
BATCH = 8
loader = DataLoader(data, batch_size=BATCH, sampler=DistributedSampler(data), drop_last=True)
noise = np.random.default_rng(rank)
for x, y in loader:
    y = torch.where(torch.from_numpy(noise.random(len(y)) < 0.3), 0, y)
    opt.zero_grad()
    F.cross_entropy(model(x), y).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
