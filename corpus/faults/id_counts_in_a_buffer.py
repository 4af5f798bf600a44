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
ids, target = torch.randint(30, (6, 8)), torch.randn(6, 8, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 1, sparse=True)
        self.register_buffer("seen", torch.ones(30))

    def forward(self, x):
        counts = torch.bincount(x, minlength=30).float()
        if FIXED:
            dist.all_reduce(counts)
        self.seen += counts
        return self.table(x) - self.seen[x, None].log()


model = DDP(Net())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(ids[step, rank::world]), target[step, rank::world]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
