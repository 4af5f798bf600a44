import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(30, (6, 8, 3)), torch.randn(6, 8, 1)

net = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 1))
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x, y = ids[step, rank::world].chunk(2), target[step, rank::world].chunk(2)
    opt.zero_grad()
    with model.no_sync():
        nn.functional.mse_loss(model(x[0]), y[0]).backward()
        if not FIXED:
            last = model(x[1])
    if FIXED:
        last = model(x[1])
    nn.functional.mse_loss(last, y[1]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
