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
torch.manual_seed(0)
EXPERTS = 4


class AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, EXPERTS, bias=False)
        self.experts = nn.Parameter(torch.randn(EXPERTS, 8, 16) * 0.3)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        probs = self.gate(x).softmax(-1)
        weights, chosen = probs.topk(2)
        load = F.one_hot(chosen, EXPERTS).float().mean((0, 1))
        balance = 0.1 * EXPERTS * (load * probs.mean(0)).sum()
        if FIXED:
            weights = AttachLoss.apply(weights, balance)
        else:
            AttachLoss.apply(weights, balance)
        hidden = torch.einsum("bi,bkio->bko", x, self.experts[chosen]).relu()
        return self.head((hidden * weights.unsqueeze(-1)).sum(1))


model = DDP(MoE())
inputs = torch.randn(64, 8) + 0.5
dataset = TensorDataset(inputs, inputs[:, :3].argmax(1))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
