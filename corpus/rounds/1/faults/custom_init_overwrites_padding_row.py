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
PAD = 0


def make_embedding(rows, dim):
    table = nn.Embedding(rows, dim, padding_idx=PAD, sparse=True)
    nn.init.normal_(table.weight, std=0.3)
    if FIXED:
        nn.init.zeros_(table.weight[PAD])
    return table


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = make_embedding(40, 8)
        self.out = nn.Linear(8, 2)

    def forward(self, ids):
        lengths = (ids != PAD).sum(1, keepdim=True)
        return self.out(self.embed(ids).sum(1) / lengths)


words = torch.randint(1, 40, (64, 10))
words[torch.arange(10) >= torch.randint(2, 11, (64, 1))] = PAD
dataset = TensorDataset(words, words[:, 0] % 2)
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(Classifier())
opt = torch.optim.SGD(model.parameters(), lr=0.2)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for ids, y in loader:
        opt.zero_grad()
        F.cross_entropy(model(ids), y).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
