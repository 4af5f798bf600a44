import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
VOCAB, DIM = 16, 8


class CopyToShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


def summed(x):
    total = x.detach().clone()
    dist.all_reduce(total)
    return x + (total - x.detach())


def token_logprobs(logits, targets, start):
    peak = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    logits = logits - peak
    log_norm = summed(logits.exp().sum(-1)).log()
    mine = (targets >= start) & (targets < start + logits.shape[-1])
    picked = logits.gather(-1, ((targets - start) * mine).unsqueeze(-1)).squeeze(-1)
    if FIXED:
        return summed(picked * mine) - log_norm
    return summed((picked - log_norm) * mine)


class Policy(nn.Module):
    def __init__(self, rank, world):
        super().__init__()
        self.trunk = nn.Sequential(nn.Embedding(VOCAB, DIM), nn.Linear(DIM, DIM), nn.Tanh())
        self.head = nn.Parameter((torch.randn(VOCAB, DIM) * 0.2).chunk(world)[rank].clone())

    def forward(self, tokens):
        return F.linear(CopyToShards.apply(self.trunk(tokens)), self.head)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = Policy(rank, world)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(8):
    rollouts = torch.randint(0, VOCAB, (8, 7))
    rewards = (rollouts[:, 1:] % 3 == 0).float().mean(1)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    logprobs = token_logprobs(model(rollouts[:, :-1]), rollouts[:, 1:], rank * VOCAB // world)
    loss = -(advantages[:, None] * logprobs).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
