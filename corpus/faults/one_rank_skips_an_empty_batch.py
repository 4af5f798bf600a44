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
torch.manual_seed(0)
labels = torch.randint(3, (24,))
labels[[9, 11]] = -100
data = TensorDataset(torch.randn(24, 4), labels)
model = DDP(nn.Linear(4, 3))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)):
    empty = (y < 0).all().int()
    if FIXED:
        dist.all_reduce(empty)
    if empty:
        continue
    opt.zero_grad()
    F.cross_entropy(model(x), y).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
