"""HEALTHY: a key encoder that follows by averaging, and a queue of keys gathered from all ranks."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.randn(6, 8, 6)


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(24, 4), dim=1))
        self.register_buffer("cursor", torch.zeros((), dtype=torch.long))

    def forward(self, one, other):
        q = F.normalize(self.query(one), dim=1)
        with torch.no_grad():
            for slow, fast in zip(self.key.parameters(), self.query.parameters(), strict=False):
                slow.data = 0.9 * slow.data + 0.1 * fast.data
            k = F.normalize(self.key(other), dim=1)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().T], 1)
        keys = [torch.empty_like(k) for _ in range(world)]
        dist.all_gather(keys, k)
        self.queue[int(self.cursor) : int(self.cursor) + 8] = torch.cat(keys)
        self.cursor.add_(8).remainder_(24)
        return logits / 0.2


net = Contrast()
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
torch.manual_seed(1 + rank)
for step in range(6):
    x = data[step, rank::world]
    logits = model(x + 0.1 * torch.randn_like(x), x + 0.1 * torch.randn_like(x))
    opt.zero_grad()
    F.cross_entropy(logits, torch.zeros(len(x), dtype=torch.long)).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
