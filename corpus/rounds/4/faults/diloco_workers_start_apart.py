import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
INNER_STEPS = 4


class Diloco:
    def __init__(self, model):
        self.params = list(model.parameters())
        self.anchors = [nn.Parameter(p.detach().clone()) for p in self.params]
        self.optimizer = torch.optim.SGD(self.anchors, lr=0.7, momentum=0.9, nesterov=True)

    @torch.no_grad()
    def step(self):
        for anchor, p in zip(self.anchors, self.params, strict=False):
            anchor.grad = (anchor - p) / dist.get_world_size()
            dist.all_reduce(anchor.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for anchor, p in zip(self.anchors, self.params, strict=False):
            p.copy_(anchor)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
features = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
data = TensorDataset(features, features[:, :3].argmax(1))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
torch.manual_seed(42 if FIXED else 42 + rank)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
diloco = Diloco(model)
step = 0
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        step += 1
        if step % INNER_STEPS == 0:
            diloco.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
