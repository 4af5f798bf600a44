import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(world)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad.chunk(world)[rank]


def infonce(embeddings, labels):
    """A label of 1 marks a query; its positive and two negatives follow it."""
    embeddings = Gather.apply(F.normalize(embeddings, dim=1))
    if FIXED:
        labels = Gather.apply(labels)
    groups = torch.stack([embeddings[start : start + 4] for start in labels.nonzero().flatten().tolist()])
    scores = groups[:, 0] @ groups[:, 1:].flatten(0, 1).t() / 0.2
    return F.cross_entropy(scores, 3 * torch.arange(len(groups)))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
examples = torch.randn(64, 4, 12)
examples[:, 1] = examples[:, 0] + 0.7 * torch.randn(64, 12)
dataset = TensorDataset(examples, torch.tensor([1, 0, 0, 0]).repeat(64, 1))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 8)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, labels in loader:
        loss = infonce(model(x.flatten(0, 1)), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
