import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
world = dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 5), torch.randn(48, 3))


class ReducingSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                total = parameter.grad.clone()
                dist.all_reduce(total)
                parameter -= group["lr"] * (total / world if FIXED else total)


model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
opt = ReducingSGD(model.parameters(), lr=0.1)
for x, y in DataLoader(data, 4, sampler=DistributedSampler(data)):
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
