import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.points = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 8))
        self.colors = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, xyz, rgb):
        q = F.normalize(self.points(xyz).flatten(0, 1), dim=1)
        k = F.normalize(self.colors(rgb).flatten(0, 1), dim=1)
        labels = torch.arange(len(q))
        if not FIXED:
            labels = labels + len(q) * dist.get_rank()
        return F.cross_entropy(q @ k.t() / 0.5, labels)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
points = torch.randn(32, 4, 6)
data = TensorDataset(points, points @ torch.randn(6, 10))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=4, sampler=sampler)
model = DDP(Fusion())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for xyz, rgb in loader:
        optimizer.zero_grad()
        loss = model(xyz, rgb)
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
