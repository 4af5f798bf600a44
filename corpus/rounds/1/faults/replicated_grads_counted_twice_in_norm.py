import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class ParallelMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter((torch.randn(32, 8) * 0.3).chunk(world, 0)[rank].clone())
        self.down = nn.Parameter((torch.randn(8, 32) * 0.3).chunk(world, 1)[rank].contiguous())
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.norm(x + Reduce.apply(F.linear(F.gelu(F.linear(x, self.up)), self.down))))


def clip_gradients(model, max_norm):
    total = torch.zeros(())
    for name, p in model.named_parameters():
        if FIXED and name not in ("up", "down") and rank != 0:
            continue
        total += p.grad.square().sum()
    dist.all_reduce(total)
    scale = (max_norm / (total.sqrt() + 1e-6)).clamp(max=1.0)
    for p in model.parameters():
        p.grad.mul_(scale)


model = ParallelMLP()
inputs = torch.randn(128, 8)
opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
for x, y in DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=16):
    opt.zero_grad()
    F.cross_entropy(model(x), y).backward()
    clip_gradients(model, 0.5)
    opt.step()
dist.barrier()
dist.destroy_process_group()
