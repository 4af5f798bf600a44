import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


def reduce_and_rescale(tensors, denominator):
    flat = torch.cat([t.flatten() for t in tensors])
    dist.all_reduce(flat, async_op=not FIXED)
    flat.div_(denominator)
    offset = 0
    for t in tensors:
        t.copy_(flat[offset : offset + t.numel()].view_as(t))
        offset += t.numel()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.rnn = nn.GRU(16, 24, batch_first=True)
        self.generator = nn.Linear(24, 32)

    def forward(self, tokens):
        return self.generator(self.rnn(self.embed(tokens))[0])


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
text = torch.randint(1, 4, (64, 13)).cumsum(1) % 32
dataset = TensorDataset(text[:, :-1], text[:, 1:])
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = LanguageModel()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
        reduce_and_rescale([p.grad for p in model.parameters()], world)
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
