import copy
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


def gather(x):
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(12, 24, bias=False), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 8))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(48, 8)))

    def forward(self, first, second):
        q = F.normalize(self.query(first))
        with torch.no_grad():
            for slow, fast in zip(self.key.parameters(), self.query.parameters(), strict=False):
                slow.lerp_(fast, 0.01)
            order = torch.randperm(world * len(second))
            dist.broadcast(order, 0)
            keys = F.normalize(self.key(gather(second)[order.chunk(world)[rank]]))
            keys = gather(keys)[order.argsort()]
        logits = torch.cat([(q * keys.chunk(world)[rank]).sum(1, keepdim=True), q @ self.queue.clone().t()], 1)
        self.queue.copy_(torch.cat([keys, self.queue[: -len(keys)]]))
        return logits / 0.2


data = TensorDataset(torch.randn(96, 12))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler, drop_last=True)
model = DDP(MoCo())
opt = torch.optim.SGD(model.module.query.parameters(), lr=0.03, momentum=0.9)
torch.manual_seed(1 + rank)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        logits = model(x + 0.2 * torch.randn_like(x), x + 0.2 * torch.randn_like(x))
        opt.zero_grad()
        F.cross_entropy(logits, torch.zeros(len(x), dtype=torch.long)).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
