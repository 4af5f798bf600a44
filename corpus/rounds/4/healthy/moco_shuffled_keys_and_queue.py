import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def gather(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 6))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(32, 6), dim=1))

    def forward(self, first, second):
        rank, world = dist.get_rank(), dist.get_world_size()
        q = F.normalize(self.query(first), dim=1)
        with torch.no_grad():
            for slow, fast in zip(self.key.parameters(), self.query.parameters(), strict=False):
                slow.lerp_(fast, 0.01)
            order = torch.randperm(world * len(second))
            dist.broadcast(order, 0)
            shuffled = F.normalize(self.key(gather(second)[order.chunk(world)[rank]]), dim=1)
            keys = gather(shuffled)[order.argsort()]
        logits = torch.cat([(q * keys.chunk(world)[rank]).sum(1, keepdim=True), q @ self.queue.clone().t()], 1)
        self.queue.copy_(torch.cat([self.queue[len(keys) :], keys]))
        return logits / 0.2


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 8))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(MoCo())
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
torch.manual_seed(1 + rank)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        logits = model(x + 0.2 * torch.randn_like(x), x + 0.2 * torch.randn_like(x))
        loss = F.cross_entropy(logits, torch.zeros(len(x), dtype=torch.long))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
