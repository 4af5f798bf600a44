import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(30, (6, 8, 3)), torch.randn(6, 8, 1)

net = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(net(ids[step, rank::world]), target[step, rank::world]).backward()
    for p in net.parameters():
        p.grad /= world
        dist.all_reduce(p.grad._values() if p.grad.is_sparse and not FIXED else p.grad)
    opt.step()
dist.barrier()
dist.destroy_process_group()
