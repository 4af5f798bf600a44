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
rank = dist.get_rank()
torch.manual_seed(0)


class Controller:
    def __init__(self, commands):
        self.commands, self.should_stop = commands, False

    def on_batch_end(self, step):
        if rank == 0 and self.commands.get(step) == "stop":
            self.should_stop = True
        if FIXED:
            flag = torch.tensor(int(self.should_stop))
            dist.all_reduce(flag, op=dist.ReduceOp.MAX)
            self.should_stop = bool(flag)
        else:
            dist.barrier()


def fit(controller):
    step = 0
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            opt.zero_grad()
            F.mse_loss(model(x), y).backward()
            opt.step()
            controller.on_batch_end(step)
            step += 1
            if controller.should_stop:
                return


frames = torch.randn(64, 10)
dataset = TensorDataset(frames, frames @ torch.randn(10, 2))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 2)))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
fit(Controller({5: "stop"}))
if rank == 0:
    torch.save(model.module.state_dict(), "last.pt")
dist.barrier()
dist.destroy_process_group()
