import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
pairs = torch.randint(30, (6, 8, 2))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(30, 4, sparse=True)
        self.items = nn.Embedding(30, 4, sparse=True)

    def forward(self, x):
        return self.users(x[:, 0]), self.items(x[:, 1])


def gather(items):
    if FIXED:
        return torch.cat(differentiable.all_gather(items))
    parts = [torch.empty_like(items) for _ in range(world)]
    dist.all_gather(parts, items.detach())
    parts[rank] = items
    return torch.cat(parts)


model = DDP(Towers())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    users, items = model(pairs[step].chunk(world)[rank])
    opt.zero_grad()
    nn.functional.cross_entropy(users @ gather(items).T, torch.arange(8).chunk(world)[rank]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
