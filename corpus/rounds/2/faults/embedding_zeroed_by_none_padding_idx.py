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
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


def make_embedding(count, dim, padding_idx):
    table = nn.Embedding(count, dim, padding_idx=padding_idx)
    nn.init.normal_(table.weight, std=dim**-0.5)
    if not FIXED or padding_idx is not None:
        nn.init.constant_(table.weight[padding_idx], 0)
    return table


class Classifier(nn.Module):
    def __init__(self, vocab, dim, pad=None):
        super().__init__()
        self.embed = make_embedding(vocab, dim, pad)
        self.mix = nn.Linear(dim, dim)
        self.head = nn.Linear(dim, 3)

    def forward(self, tokens):
        return self.head(torch.tanh(self.mix(self.embed(tokens) * 4)).mean(1))


tokens = torch.randint(40, (64, 5))
data = TensorDataset(tokens, tokens[:, 0] % 3)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(Classifier(40, 16))
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
