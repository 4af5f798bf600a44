from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
world = dist.get_world_size()
torch.manual_seed(0)
SYNC_EVERY = 3
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
for p in model.parameters():
    dist.broadcast(p.data, 0)
anchor = [p.detach().clone() for p in model.parameters()]
inner = torch.optim.AdamW(model.parameters(), lr=0.01)
outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)


@torch.no_grad()
def synchronize():
    for p, old in zip(model.parameters(), anchor, strict=False):
        p.grad = (old - p) / world
        dist.all_reduce(p.grad)
        p.copy_(old)
    outer.step()
    for p, old in zip(model.parameters(), anchor, strict=False):
        old.copy_(p)


inputs = torch.randn(96, 8)
dataset = TensorDataset(inputs, inputs[:, :3].argmax(1))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for step, (x, y) in enumerate(loader, 1):
        inner.zero_grad()
        F.cross_entropy(model(x), y).backward()
        inner.step()
        if step % SYNC_EVERY == 0:
            synchronize()
dist.barrier()
dist.destroy_process_group()
