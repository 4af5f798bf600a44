"""HEALTHY: each rank climbs along its own gradient, takes the shared gradient there, and steps from where it began."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data, target = torch.randn(6, 8, 4), torch.randn(6, 8, 1)

net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(6):
    x, y = data[step, rank::world], target[step, rank::world]
    with model.no_sync():
        F.mse_loss(model(x), y).backward()
    with torch.no_grad():
        norm = torch.stack([p.grad.norm() for p in net.parameters()]).norm()
        before = [p.clone() for p in net.parameters()]
        for p in net.parameters():
            p.add_(0.05 * p.grad / norm)
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    for p, old in zip(net.parameters(), before, strict=False):
        p.data = old
    opt.step()
    opt.zero_grad()
dist.barrier()
dist.destroy_process_group()
