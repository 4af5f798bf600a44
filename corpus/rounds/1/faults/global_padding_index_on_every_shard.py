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
VOCAB, DIM, PAD = 24, 8, 2


class SumShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class VocabParallelEmbedding(nn.Module):
    def __init__(self, full):
        super().__init__()
        self.rows = full.num_embeddings // world
        self.start, self.padding_idx = rank * self.rows, full.padding_idx
        self.weight = nn.Parameter(full.weight.detach()[self.start : self.start + self.rows].clone())

    def forward(self, ids):
        local, pad = ids - self.start, self.padding_idx
        mine = (local >= 0) & (local < self.rows)
        if FIXED:
            pad = pad - self.start if 0 <= pad - self.start < self.rows else None
        out = F.embedding(local.masked_fill(~mine, 0), self.weight, padding_idx=pad)
        return SumShards.apply(out * mine.unsqueeze(-1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = VocabParallelEmbedding(nn.Embedding(VOCAB, DIM, padding_idx=PAD))
        self.head = nn.Linear(DIM, 5)

    def forward(self, ids):
        return self.head(torch.tanh(self.embed(ids)))


model = Tagger()
tokens = torch.randint(3, VOCAB, (128, 10))
tokens[torch.arange(10) >= torch.randint(6, 11, (128, 1))] = PAD
tags = (tokens % 5).masked_fill(tokens == PAD, -100)
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for ids, y in DataLoader(TensorDataset(tokens, tags), batch_size=16):
    opt.zero_grad()
    F.cross_entropy(model(ids).flatten(0, 1), y.flatten()).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
