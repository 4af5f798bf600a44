from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_fn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CLASSES, DIM, SAMPLED = 80, 8, 20


class PartialFC(nn.Module):
    def __init__(self, rank, world):
        super().__init__()
        self.world, self.start = world, rank * CLASSES // world
        self.weight = nn.Parameter(torch.randn(CLASSES // world, DIM) * 0.1)

    def forward(self, features, labels):
        features = torch.cat(dist_fn.all_gather(features))
        parts = [torch.empty_like(labels) for _ in range(self.world)]
        dist.all_gather(parts, labels)
        labels = torch.cat(parts) - self.start
        priority = torch.rand(len(self.weight))
        priority[labels[(labels >= 0) & (labels < len(self.weight))]] = 2.0
        rows = priority.topk(SAMPLED).indices.sort().values
        target = (labels[:, None] == rows[None, :]).float()
        logits = 8 * (F.linear(F.normalize(features), F.normalize(self.weight[rows])) - 0.2 * target)
        sums = dist_fn.all_reduce(torch.stack([logits.exp().sum(1), (logits * target).sum(1)]))
        return (sums[0].log() - sums[1]).mean()


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
identities = torch.arange(160) % CLASSES
data = TensorDataset(torch.randn(CLASSES, 12)[identities] + 0.1 * torch.randn(160, 12), identities)
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=10, sampler=sampler)
backbone = DDP(nn.Sequential(nn.Linear(12, 16), nn.PReLU(), nn.Linear(16, DIM)))
torch.manual_seed(1 + rank)
head = PartialFC(rank, world)
# Every rank backpropagates the same global loss. DDP averages that out for the backbone, this hook for the centres.
head.weight.register_hook(lambda grad: grad / world)
groups = [{"params": backbone.parameters()}, {"params": head.parameters()}]
optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.9, weight_decay=5e-4)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = head(backbone(x), y)
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
