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
DIM, EXPERTS = 8, 4


def gather(x):
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


def sum_and_split(x):
    x = x.contiguous().clone()
    dist.all_reduce(x)
    return x.chunk(world)[rank].clone()


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, there, back):
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.back(grad), None, None


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(DIM, EXPERTS, bias=False)
        self.experts = nn.Parameter((0.3 * torch.randn(EXPERTS, DIM, DIM)).chunk(world)[rank].clone())
        self.head = nn.Linear(DIM, 3)

    def forward(self, x):
        probs = self.router(x).softmax(1)
        chosen = torch.zeros_like(probs).scatter(1, probs.topk(2).indices, 1.0)
        gates = Exchange.apply(probs * chosen, gather, sum_and_split) if FIXED else gather(probs * chosen)
        outputs = torch.einsum("nd,edh->neh", gather(x), self.experts).tanh()
        mixed = Exchange.apply((outputs * gates.chunk(world, 1)[rank][..., None]).sum(1), sum_and_split, gather)
        return self.head(x + mixed), EXPERTS * (probs.mean(0) * chosen.mean(0)).sum()


model = MoE()
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for x in torch.randn(8, world, 16, DIM)[:, rank]:
    opt.zero_grad()
    logits, balance = model(x)
    (F.cross_entropy(logits, x[:, :3].argmax(1)) + 0.01 * balance).backward()
    for p in model.parameters():
        if p is not model.experts:
            dist.all_reduce(p.grad)
        p.grad /= world
    opt.step()
dist.barrier()
dist.destroy_process_group()
