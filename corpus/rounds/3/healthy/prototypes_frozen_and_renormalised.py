from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8))
        self.prototypes = nn.Linear(8, 6, bias=False)

    def forward(self, x):
        return self.prototypes(F.normalize(self.trunk(x), dim=1))


@torch.no_grad()
def assign(scores):
    codes = (scores / 0.1).exp()
    for _ in range(3):
        mass = codes.sum(0)
        dist.all_reduce(mass)
        codes = codes / mass
        codes = codes / codes.sum(1, keepdim=True)
    return codes


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(64, 12))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(Network())
prototypes = model.module.prototypes.weight
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-6)
torch.manual_seed(1 + rank)

step = 0
for epoch in range(3):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        with torch.no_grad():
            prototypes.copy_(F.normalize(prototypes, dim=1))
        views = x.repeat(2, 1)
        a, b = model(views + 0.2 * torch.randn_like(views)).chunk(2)
        loss = (F.cross_entropy(a / 0.2, assign(b)) + F.cross_entropy(b / 0.2, assign(a))) / 2
        optimizer.zero_grad()
        loss.backward()
        if step < 4:
            prototypes.grad = None
        optimizer.step()
        step += 1

dist.barrier()
dist.destroy_process_group()
