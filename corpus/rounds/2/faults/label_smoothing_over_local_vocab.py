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
VOCAB, DIM = 32, 16
PART = VOCAB // world


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


def sum_grad(grad):
    grad = grad.clone()
    dist.all_reduce(grad)
    return grad


def parallel_cross_entropy(logits, target, smoothing):
    top = logits.detach().amax(1, keepdim=True)
    dist.all_reduce(top, op=dist.ReduceOp.MAX)
    logits = logits - top
    local = target - rank * PART
    mine = (local >= 0) & (local < PART)
    picked = SumOverRanks.apply(logits.gather(1, local.clamp(0, PART - 1)[:, None])[:, 0] * mine)
    log_total = SumOverRanks.apply(logits.exp().sum(1)).log()
    average = SumOverRanks.apply(logits.sum(1)) / VOCAB if FIXED else logits.mean(1)
    return (log_total - (1 - smoothing) * picked - smoothing * average).mean()


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.block = nn.Linear(DIM, DIM)
        self.head = nn.Parameter((0.2 * torch.randn(VOCAB, DIM)).chunk(world)[rank].clone())

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens)).tanh()
        hidden.register_hook(sum_grad)
        return F.linear(hidden, self.head)


model = LM()
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for batch in torch.randint(1, 4, (8, 8, 17)).cumsum(2) % VOCAB:
    opt.zero_grad()
    parallel_cross_entropy(model(batch[:, :-1].flatten()), batch[:, 1:].flatten(), 0.1).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
