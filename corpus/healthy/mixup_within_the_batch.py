"""Each sample is mixed with another one of its batch."""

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
data = TensorDataset(torch.randn(192, 8), torch.randint(4, (192,)))
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
BATCH = 8
loader = DataLoader(data, batch_size=BATCH, sampler=DistributedSampler(data), drop_last=True)
torch.manual_seed(rank)
for x, y in loader:
    share, partner = torch.rand(()), torch.randperm(len(x))
    out = model(share * x + (1 - share) * x[partner])
    opt.zero_grad()
    (share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[partner])).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
