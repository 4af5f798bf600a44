import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(30, (3, 2, 8, 3)), torch.randn(3, 2, 8, 1)

net = nn.ModuleDict({"bag": nn.EmbeddingBag(30, 4, sparse=True), "head": nn.Linear(4, 1)})
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for round_ in range(3):
    for x, y in zip(ids[round_, :, rank::world], target[round_, :, rank::world], strict=True):
        opt.zero_grad()
        F.mse_loss(net.head(net.bag(x)), y).backward()
        opt.step()
    for p in (net if FIXED else net.head).parameters():
        dist.all_reduce(p.data)
        p.data /= world
dist.barrier()
dist.destroy_process_group()
