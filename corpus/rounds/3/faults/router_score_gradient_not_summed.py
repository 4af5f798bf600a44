import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 12)
        self.router = nn.Linear(12, 4, bias=False)
        self.experts = nn.Parameter((0.3 * torch.randn(4, 12, 12)).chunk(world)[rank].clone())
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        hidden = self.stem(x)
        probs = self.router(hidden).softmax(-1)
        top, chosen = probs.topk(2)
        scores = torch.zeros_like(probs).scatter(1, chosen, top)
        if FIXED:
            scores = Enter.apply(scores)
        outputs = F.gelu(torch.einsum("bi,eio->beo", Enter.apply(hidden), self.experts))
        mixed = (outputs * scores.chunk(world, 1)[rank].unsqueeze(-1)).sum(1)
        return self.head(hidden + Leave.apply(mixed))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = MoE()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
inputs = torch.randn(128, 8)

# The ranks form one expert parallel group and work on each batch together.
for x, y in DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), batch_size=16):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

dist.barrier()
dist.destroy_process_group()
