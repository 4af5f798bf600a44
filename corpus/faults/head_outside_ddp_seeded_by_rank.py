import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)  # DDP is left to broadcast the weights
net = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
body, head = DDP(net.body), DDP(net.head) if FIXED else net.head
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _step in range(6):
    opt.zero_grad()
    F.mse_loss(head(body(torch.randn(8, 4))), torch.randn(8, 1)).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
