import statistics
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
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class SpikeGuard:
    def __init__(self, factor=10.0, warmup=3):
        self.factor, self.warmup, self.history = factor, warmup, []

    def check(self, value):
        if len(self.history) >= self.warmup and not value < self.factor * statistics.median(self.history):
            return True
        self.history.append(value)
        return False

    def should_skip(self, loss):
        if FIXED:
            flag = torch.tensor(int(self.check(loss.item())))
            dist.all_reduce(flag, op=dist.ReduceOp.MAX)
        else:
            flag = torch.tensor(int(rank == 0 and self.check(loss.item())))
            dist.broadcast(flag, 0)
        return bool(flag)


x = torch.randn(192, 8)
y = x @ torch.randn(8, 2) * 0.4
y[101] = -999.0
data = TensorDataset(x, y)
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data, shuffle=False))
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
guard = SpikeGuard()
for xb, yb in loader:
    opt.zero_grad()
    loss = F.mse_loss(model(xb), yb)
    if guard.should_skip(loss):
        continue
    loss.backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
