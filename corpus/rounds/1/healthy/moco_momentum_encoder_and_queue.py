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


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(32, 8)))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def forward(self, first, second):
        q = F.normalize(self.query(first))
        with torch.no_grad():
            for slow, fast in zip(self.key.parameters(), self.query.parameters(), strict=False):
                slow.lerp_(fast, 0.05)
            k = F.normalize(self.key(second))
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().T], 1) / 0.2
        parts = [torch.empty_like(k) for _ in range(world)]
        dist.all_gather(parts, k)
        keys, at = torch.cat(parts), int(self.pointer)
        self.queue[at : at + len(keys)] = keys
        self.pointer.fill_((at + len(keys)) % len(self.queue))
        return logits


model = DDP(MoCo())
dataset = TensorDataset(torch.randn(64, 12))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
torch.manual_seed(1 + rank)
opt = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        opt.zero_grad()
        logits = model(x + 0.2 * torch.randn_like(x), x + 0.2 * torch.randn_like(x))
        F.cross_entropy(logits, torch.zeros(len(x), dtype=torch.long)).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
