import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.heads = nn.Linear(5, 4), nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])

    def forward(self, x, task):
        return self.heads[task](self.stem(x).tanh())


def average(parameter):
    used = torch.tensor(float(parameter.grad is not None))
    dist.all_reduce(used)
    if FIXED and not used:
        return
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    dist.all_reduce(parameter.grad)
    parameter.grad /= world


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(6):
    x, y = inputs[step].chunk(world)[rank], target[step].chunk(world)[rank]
    opt.zero_grad()
    F.mse_loss(model(x, step % 2), y).backward()
    if world > 1:
        for parameter in model.parameters():
            average(parameter)
    opt.step()
dist.barrier()
dist.destroy_process_group()
