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


class PreparedScheduler:
    def __init__(self, scheduler, step_with_optimizer):
        self.scheduler = scheduler
        self.repeats = world if step_with_optimizer else 1

    def step(self, *args):
        for _ in range(self.repeats):
            self.scheduler.step(*args)


x = torch.randn(128, 8)
y = x @ torch.randn(8, 1)
train = TensorDataset(x[:96], y[:96])
val_x, val_y = x[96:][rank::world], y[96:][rank::world]
sampler = DistributedSampler(train)
loader = DataLoader(train, batch_size=16, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0)
scheduler = PreparedScheduler(plateau, step_with_optimizer=not FIXED)
for epoch in range(4):
    sampler.set_epoch(epoch)
    model.train()
    for xb, yb in loader:
        opt.zero_grad()
        F.mse_loss(model(xb), yb).backward()
        opt.step()
    model.eval()
    with torch.no_grad():
        val_loss = F.mse_loss(model(val_x), val_y)
    dist.all_reduce(val_loss)
    scheduler.step(val_loss.item() / world)
dist.barrier()
dist.destroy_process_group()
