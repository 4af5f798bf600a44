import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class Contrastive(nn.Module):
    def __init__(self, gather_across_devices=False):
        super().__init__()
        self.gather_across_devices = gather_across_devices

    def collect(self, x):
        parts = [torch.empty_like(x) for _ in range(world)]
        dist.all_gather(parts, x.detach().contiguous())
        parts[rank] = x
        return torch.cat(parts)

    def forward(self, queries, documents):
        if self.gather_across_devices:
            queries, documents = self.collect(queries), self.collect(documents)
        scores = torch.einsum("aqh,bdh->abqd", queries, documents).amax(-1).sum(-1)
        loss = F.cross_entropy(scores, torch.arange(len(queries)))
        if self.gather_across_devices or not FIXED:
            loss = loss * world
        return loss


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
documents = torch.randn(64, 6, 12)
dataset = TensorDataset(documents[:, :3] + 0.5 * torch.randn(64, 3, 12), documents)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 8)))
criterion = Contrastive()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for query, document in loader:
        vectors = F.normalize(model(torch.cat([query, document], 1)), dim=-1)
        loss = criterion(vectors[:, :3], vectors[:, 3:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
