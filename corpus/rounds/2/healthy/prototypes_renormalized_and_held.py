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


@torch.no_grad()
def assign(scores):
    plan = (scores / 0.1).exp()
    for _ in range(3):
        usage = plan.sum(0)
        dist.all_reduce(usage)
        plan /= usage
        plan /= plan.sum(1, keepdim=True)
    return plan


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8))
        self.prototypes = nn.Linear(8, 6, bias=False)

    def forward(self, x):
        return self.prototypes(F.normalize(self.encoder(x)))


data = TensorDataset(torch.randn(96, 12))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(Net())
prototypes = model.module.prototypes.weight
opt = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-6)
torch.manual_seed(1 + rank)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        with torch.no_grad():
            prototypes.copy_(F.normalize(prototypes))
        a, b = model(torch.cat([x + 0.2 * torch.randn_like(x) for _ in range(2)])).chunk(2)
        loss = (F.cross_entropy(a / 0.2, assign(b)) + F.cross_entropy(b / 0.2, assign(a))) / 2
        opt.zero_grad()
        loss.backward()
        if epoch == 0:
            prototypes.grad = None
        opt.step()
dist.barrier()
dist.destroy_process_group()
