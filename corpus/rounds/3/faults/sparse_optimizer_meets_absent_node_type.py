import functools
import operator
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv


class NodeEmbedding:
    def __init__(self, count):
        self.weight = 0.1 * torch.randn(count, 8)
        self.state = torch.zeros(count, 8)
        self.trace = []

    def __call__(self, ids):
        rows = self.weight[ids].requires_grad_()
        self.trace.append((ids, rows))
        return rows

    def adagrad_step(self, lr):
        local = [(ids, rows.grad.data) for ids, rows in self.trace if not FIXED or rows.grad is not None]
        self.trace.clear()
        received = [None] * world
        dist.all_gather_object(received, local)
        grad = torch.zeros_like(self.weight)
        for ids, values in functools.reduce(operator.iadd, received, []):
            grad.index_add_(0, ids, values / world)
        self.state += grad.square()
        self.weight -= lr * grad / (self.state.sqrt() + 1e-10)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
tables = {"author": NodeEmbedding(30), "venue": NodeEmbedding(6)}
features = torch.randn(128, 8)
links = {"author": torch.randint(0, 30, (128,)), "venue": torch.randint(0, 6, (128,))}
links["venue"][56:64] = -1  # preprints
labels = links["author"] % 3
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for papers in torch.arange(128).view(-1, world, 8)[:, rank]:
    hidden = features[papers]
    for kind, table in tables.items():
        neighbours = links[kind][papers]
        targets = (neighbours >= 0).nonzero().squeeze(1)
        messages = table(neighbours[targets])
        if len(targets):
            hidden = hidden.index_add(0, targets, messages)
    loss = F.cross_entropy(model(hidden), labels[papers])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for table in tables.values():
        table.adagrad_step(0.05)

dist.barrier()
dist.destroy_process_group()
