import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def phase_loss(name, real):
    if name == "G":
        return F.softplus(-D(G(torch.randn(len(real), 4)))).mean()
    if name == "D":
        return F.softplus(D(G(torch.randn(len(real), 4)))).mean() + F.softplus(-D(real)).mean()
    real = real.clone().requires_grad_()
    (slope,) = torch.autograd.grad(D(real).sum(), real, create_graph=True)
    return 0.5 * slope.square().sum(1).mean()


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
dataset = TensorDataset(1 + 0.5 * torch.randn(96, 6))
loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset))
torch.manual_seed(10 + rank)
G = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(0.2), nn.Linear(16, 6)).requires_grad_(False)
D = nn.Sequential(nn.Linear(6, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1)).requires_grad_(False)
for p in [*G.parameters(), *D.parameters()]:
    dist.broadcast(p, src=0)
G_ema = copy.deepcopy(G).eval()
g_opt = torch.optim.Adam(G.parameters(), lr=2e-3, betas=(0.0, 0.99))
d_opt = torch.optim.Adam(D.parameters(), lr=2e-3 * 0.8, betas=(0.0, 0.99**0.8))
phases = [("G", G, g_opt, 1), ("D", D, d_opt, 1), ("R1", D, d_opt, 4)]

for index, (real,) in enumerate(loader):
    for name, network, optimizer, interval in phases:
        if index % interval:
            continue
        optimizer.zero_grad()
        network.requires_grad_(True)
        (interval * phase_loss(name, real)).backward()
        network.requires_grad_(False)
        used = [p for p in network.parameters() if p.grad is not None]
        flat = torch.cat([p.grad.flatten() for p in used])
        dist.all_reduce(flat)
        for p, grad in zip(used, (flat / world).split([p.numel() for p in used]), strict=False):
            p.grad = grad.view_as(p)
        optimizer.step()
    for average, p in zip(G_ema.parameters(), G.parameters(), strict=False):
        average.lerp_(p, 0.1)

dist.barrier()
dist.destroy_process_group()
