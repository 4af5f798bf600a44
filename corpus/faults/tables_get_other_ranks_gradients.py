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
torch.manual_seed(0)  # the features' tables begin with the same numbers
ids, clicks = torch.randint(20, (6, world, 8)), torch.rand(6, 8, 1)


class Exchange(torch.autograd.Function):
    """From one feature of all samples to all features of this rank's samples."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        dist.all_to_all_single(out, x.contiguous())
        return torch.cat(out.chunk(world), 1)

    @staticmethod
    def backward(ctx, grad):
        grad = torch.cat(grad.chunk(world, 1)) if FIXED else grad.reshape(8, 4)
        out = torch.empty_like(grad)
        dist.all_to_all_single(out, grad.contiguous())
        return out / world


net = nn.ModuleDict({"table": nn.Embedding(20, 4, sparse=True), "top": DDP(nn.Linear(4 * world, 1))})
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    F.mse_loss(net.top(Exchange.apply(net.table(ids[step, rank]))), clicks[step].chunk(world)[rank]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
