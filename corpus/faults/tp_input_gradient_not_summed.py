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
tokens = torch.randint(16, (6, 4, 6))


class CopyToGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


class SumOverGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(16 // world, 4)
        self.up, self.down = nn.Linear(4, 8 // world), nn.Linear(8 // world, 4, bias=False)
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 16)
        for whole, shard, dim in (
            (torch.randn(16, 4), self.words.weight, 0),
            (torch.randn(8, 4) / 2, self.up.weight, 0),
            (torch.zeros(8), self.up.bias, 0),
            (torch.randn(4, 8) / 2, self.down.weight, 1),
        ):
            shard.data.copy_(whole.chunk(world, dim)[rank])

    def forward(self, ids):
        local = ids - rank * len(self.words.weight)
        held = (local >= 0) & (local < len(self.words.weight))
        x = SumOverGroup.apply(self.words(local * held) * held[..., None])
        inner = CopyToGroup.apply(self.norm(x)) if FIXED else self.norm(x)
        return self.head(x + SumOverGroup.apply(self.down(self.up(inner).tanh())))


model = Net()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(6):
    opt.zero_grad()
    F.cross_entropy(model(tokens[step, :, :-1]).flatten(0, 1), tokens[step, :, 1:].flatten()).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
