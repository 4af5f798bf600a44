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
CLASSES = 12


class GatherFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gather(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad.chunk(world)[rank] * world


class ShardedSoftmax(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(CLASSES, 8).chunk(world)[rank].clone())

    def forward(self, features, labels):
        logits = 8 * F.normalize(GatherFeatures.apply(features)) @ F.normalize(self.centres).T
        target = F.one_hot(gather(labels), CLASSES).chunk(world, 1)[rank]
        total = logits.detach().exp().sum(1)
        dist.all_reduce(total)
        # The gradients of these local terms add up to the gradient of the full cross entropy.
        return (logits.exp().sum(1) / total - (logits * target).sum(1)).mean()


def gather(x):
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


backbone, head = DDP(nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 8))), ShardedSoftmax()
people = torch.randint(CLASSES, (64,))
dataset = TensorDataset(torch.randn(CLASSES, 10)[people] + 0.3 * torch.randn(64, 10), people)
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
opt = torch.optim.SGD([{"params": backbone.parameters()}, {"params": head.parameters()}], lr=0.02, momentum=0.9)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        head(backbone(x), y).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
