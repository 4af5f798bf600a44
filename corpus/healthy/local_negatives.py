"""In-batch negatives that are meant to come from the rank's own batch."""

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
for x, _ in loader:
    out = model(x)
    opt.zero_grad()
    F.cross_entropy(out @ x[:, :4].T, torch.arange(len(x))).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
