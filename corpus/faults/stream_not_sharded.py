import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(30, (6, 8, 3)), torch.randn(6, 8, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(30, 4, sparse=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.bag(x))


class Clicks(IterableDataset):
    def __iter__(self):
        rows = list(zip(ids.flatten(0, 1), target.flatten(0, 1), strict=False))
        return iter(rows[rank::world] if FIXED else rows)


net = Net()
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _step, (x, y) in zip(range(6), DataLoader(Clicks(), batch_size=8 // world), strict=False):
    opt.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
