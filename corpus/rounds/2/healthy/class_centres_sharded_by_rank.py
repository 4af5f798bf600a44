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
LOCAL = 10


def gather(x):
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


class GatherFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gather(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad.chunk(world)[rank] * world


class PartialFC(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(LOCAL, 8))

    def forward(self, features, labels):
        local = gather(labels) - rank * LOCAL
        hit = (local[:, None] == torch.arange(LOCAL)).float()
        logits = 8 * (F.normalize(GatherFeatures.apply(features)) @ F.normalize(self.weight).t() - 0.2 * hit)
        sums = torch.stack([logits.exp().sum(1), (logits * hit).sum(1)])
        total = sums.detach().clone()
        dist.all_reduce(total)
        total = total + (sums - sums.detach())
        return (total[0].log() - total[1]).mean()


labels = torch.randint(LOCAL * world, (128,))
data = TensorDataset(torch.randn(LOCAL * world, 12)[labels] + 0.3 * torch.randn(128, 12), labels)
sampler = DistributedSampler(data)
backbone = DDP(nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8)))
torch.manual_seed(1 + rank)
head = PartialFC()
opt = torch.optim.SGD([{"params": backbone.parameters()}, {"params": head.parameters()}], lr=0.02, momentum=0.9)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(data, batch_size=16, sampler=sampler):
        opt.zero_grad()
        head(backbone(x), y).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
