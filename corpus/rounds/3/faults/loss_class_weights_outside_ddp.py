import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class CosFaceLoss(nn.Module):
    def __init__(self, classes, size, margin=0.2, scale=8.0):
        super().__init__()
        self.W = nn.Parameter(torch.randn(size, classes))
        self.margin, self.scale = margin, scale

    def forward(self, embeddings, labels):
        cosine = F.normalize(embeddings, dim=1) @ F.normalize(self.W, dim=0)
        logits = self.scale * (cosine - self.margin * F.one_hot(labels, cosine.shape[1]))
        return F.cross_entropy(logits, labels)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)
labels = torch.randint(0, 6, (64,))
dataset = TensorDataset(torch.randn(6, 12)[labels] + 0.5 * torch.randn(64, 12), labels)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
trunk = DDP(nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8)))
criterion = CosFaceLoss(6, 8)
if FIXED:
    criterion = DDP(criterion)
optimizer = torch.optim.Adam(trunk.parameters(), lr=5e-3)
loss_optimizer = torch.optim.SGD(criterion.parameters(), lr=0.1)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = criterion(trunk(x), y)
        loss_optimizer.zero_grad()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_optimizer.step()

dist.barrier()
dist.destroy_process_group()
