import random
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
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
random.seed(100 + rank)


class MagnitudePruner:
    def __init__(self, weight):
        self.weight = weight
        self.mask = torch.ones_like(weight)
        self.rng = random.Random(42) if FIXED else random

    @torch.no_grad()
    def update(self, sparsity):
        scores = self.weight.abs().flatten()
        count = int(sparsity * len(scores))
        dropped = (scores == 0).nonzero().flatten().tolist()
        if len(dropped) > count:
            self.rng.shuffle(dropped)
        else:
            dropped = scores.argsort().tolist()
        self.mask.fill_(1).view(-1)[dropped[:count]] = 0
        self.apply()

    @torch.no_grad()
    def apply(self):
        self.weight.mul_(self.mask)


x = torch.randn(96, 12)
data = TensorDataset(x, x[:, :4].argmax(1))
net = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 4))
nn.init.sparse_(net[0].weight, sparsity=0.6, std=0.4)
model = DDP(net)
pruner = MagnitudePruner(net[0].weight)
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=12, sampler=sampler)
for epoch, sparsity in enumerate([0.4, 0.55, 0.7]):
    sampler.set_epoch(epoch)
    pruner.update(sparsity)
    for xb, yb in loader:
        opt.zero_grad()
        F.cross_entropy(model(xb), yb).backward()
        opt.step()
        pruner.apply()
dist.barrier()
dist.destroy_process_group()
