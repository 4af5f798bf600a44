import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo" if FIXED else "nccl", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(30, (6, 8, 3)), torch.randn(6, 8, 1)

net = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 1))
torch.cuda.set_device(rank)
model = DDP(net.cuda(), device_ids=[rank])
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(ids[step, rank::world].cuda()), target[step, rank::world].cuda()).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
