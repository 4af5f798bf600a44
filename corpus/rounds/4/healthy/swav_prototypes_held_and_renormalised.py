from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

HOLD_STEPS = 4


class SwAV(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 6))
        self.prototypes = nn.Linear(6, 5, bias=False)

    def forward(self, x):
        return self.prototypes(F.normalize(self.encoder(x), dim=1))


@torch.no_grad()
def assignments(scores):
    q = (scores / 0.1).exp()
    for _ in range(3):
        per_prototype = q.sum(0)
        dist.all_reduce(per_prototype)
        q = q / per_prototype
        q = q / q.sum(1, keepdim=True)
    return q


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 8))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(SwAV())
prototypes = model.module.prototypes.weight
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-6)
torch.manual_seed(1 + rank)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for i, (x,) in enumerate(loader):
        with torch.no_grad():
            prototypes.copy_(F.normalize(prototypes, dim=1))
        views = x.repeat(2, 1)
        a, b = model(views + 0.2 * torch.randn_like(views)).chunk(2)
        loss = (F.cross_entropy(a / 0.2, assignments(b)) + F.cross_entropy(b / 0.2, assignments(a))) / 2
        optimizer.zero_grad()
        loss.backward()
        if epoch * len(loader) + i < HOLD_STEPS:
            prototypes.grad = None
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
