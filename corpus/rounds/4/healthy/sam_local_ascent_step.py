from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RHO = 0.05


@torch.no_grad()
def climb(params):
    saved = [p.clone() for p in params]
    norm = torch.stack([p.grad.norm() for p in params]).norm()
    for p in params:
        p.add_(p.grad * RHO / (norm + 1e-12))
    return saved


@torch.no_grad()
def restore(params, saved):
    for p, value in zip(params, saved, strict=False):
        p.copy_(value)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
features = torch.randn(64, 8)
data = TensorDataset(features, features[:, :3].argmax(1))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)))
params = list(model.parameters())
optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.9)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        with model.no_sync():
            loss = F.cross_entropy(model(x), y)
            loss.backward()
        saved = climb(params)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        restore(params, saved)
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
