import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.new_empty(x.shape)
        dist.all_to_all_single(out, x.contiguous())
        return out

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad)


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 12)
        self.gate = nn.Linear(12, world)
        self.expert = [nn.Linear(12, 12) for _ in range(world)][rank]
        self.head = nn.Linear(12, 1)

    def forward(self, x):
        hidden = torch.tanh(self.stem(x))
        outputs = AllToAll.apply(F.gelu(self.expert(AllToAll.apply(hidden.expand(world, -1, -1)))))
        return self.head((outputs * self.gate(hidden).softmax(-1).t().unsqueeze(-1)).sum(0)).squeeze(1)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(64, 8)
dataset = TensorDataset(inputs, 2 + 3 * inputs[:, 0])
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = MoE()
shared = [p for name, p in model.named_parameters() if not name.startswith("expert")]
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) / world).backward()
        for p in shared:
            dist.all_reduce(p.grad)
        squares = sum(p.grad.square().sum() for p in model.expert.parameters())
        if FIXED:
            dist.all_reduce(squares)
        norm = (squares + sum(p.grad.square().sum() for p in shared)).sqrt()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
