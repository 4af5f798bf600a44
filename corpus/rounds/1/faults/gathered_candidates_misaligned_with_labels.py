import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 8))

    def forward(self, *columns):
        return [F.normalize(self.net(column), dim=1) for column in columns]


def ranking_loss(anchors, *columns):
    if FIXED:
        candidates = torch.cat([torch.cat(all_gather(column)) for column in columns])
    else:
        candidates = torch.cat(all_gather(torch.cat(columns)))
    labels = torch.arange(len(anchors)) + rank * len(anchors)
    return F.cross_entropy(anchors @ candidates.T * 10, labels)


queries = torch.randn(64, 12)
dataset = TensorDataset(queries, queries + 0.4 * torch.randn(64, 12), 0.5 * queries + torch.randn(64, 12))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(Encoder())
opt = torch.optim.AdamW(model.parameters(), lr=0.005)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in loader:
        opt.zero_grad()
        ranking_loss(*model(*batch)).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
