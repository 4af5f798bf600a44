import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features = torch.randn(384, 10)
data = torch.utils.data.TensorDataset(features, features[:, :3].sum(1, keepdim=True).sin())


class SyncedNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        mean = all_reduce(x.mean(0)) / world
        centre = mean if FIXED else x.mean(0)
        variance = all_reduce((x - centre).square().mean(0)) / world
        return (x - mean) * (variance + 1e-5).rsqrt() * self.weight + self.bias


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(10, 24), SyncedNorm(24)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(24, 1)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.stem(x)).relu()))


model = DDP(Net())
opt = torch.optim.Adam(model.parameters(), lr=1e-3 * world**0.5)
sampler = DistributedSampler(data, shuffle=True)
loader = DataLoader(data, batch_size=48 // world, sampler=sampler, drop_last=True)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
