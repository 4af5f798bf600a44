import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
world = dist.get_world_size()
torch.manual_seed(0)


class NodeEmbedding(nn.Module):
    def __init__(self, rows, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, dim) * 0.5, requires_grad=False)
        self.trace = []

    def forward(self, ids):
        self.trace.append((ids, self.weight[ids].requires_grad_()))
        return self.trace[-1][1]


class SparseAdagrad:
    def __init__(self, table, lr):
        self.table, self.lr, self.sums = table, lr, torch.zeros_like(table.weight)

    @torch.no_grad()
    def step(self):
        work = [(gather(ids), gather(out.grad) / world) for ids, out in self.table.trace]
        if FIXED:
            work = [tuple(torch.cat(parts) for parts in zip(*work, strict=False))]
        for ids, grad in work:
            rows, inverse = ids.unique(return_inverse=True)
            grad = grad.new_zeros(len(rows), grad.shape[1]).index_add_(0, inverse, grad)
            self.sums[rows] += grad.square()
            self.table.weight[rows] -= self.lr * grad / (self.sums[rows].sqrt() + 1e-10)
        self.table.trace.clear()


class LinkModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.score = NodeEmbedding(20, 8), nn.Linear(8, 1)

    def forward(self, src, dst):
        return self.score(self.nodes(src) * self.nodes(dst)).squeeze(1)


def gather(x):
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


model = DDP(LinkModel())
src, dst = torch.randint(20, (2, 64))
dataset = TensorDataset(src, dst, (src % 2 == dst % 2).float())
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
opt, node_opt = torch.optim.Adam(model.module.score.parameters(), lr=0.02), SparseAdagrad(model.module.nodes, 0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for u, v, y in loader:
        opt.zero_grad()
        F.binary_cross_entropy_with_logits(model(u, v), y).backward()
        node_opt.step()
        opt.step()
dist.barrier()
dist.destroy_process_group()
