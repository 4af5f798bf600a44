import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
pairs = [(torch.randint(1, 80, (int(n),)), torch.randint(200, ())) for n in torch.randint(2, 10, (192,))]


def collate(rows):
    queries, items = zip(*rows, strict=True)
    return pad_sequence(queries, batch_first=True), torch.stack(items)


def gather(local):
    if FIXED:
        return torch.cat(all_gather(local))
    parts = [torch.empty_like(local) for _ in range(world)]
    dist.all_gather(parts, local.detach())
    parts[rank] = local
    return torch.cat(parts)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(80, 16, padding_idx=0)
        self.query_tower = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 16))
        self.item_tower = nn.Sequential(nn.Embedding(200, 16), nn.Dropout(0.1), nn.Linear(16, 16))

    def forward(self, queries, items):
        pooled = self.words(queries).sum(1) / (queries != 0).sum(1, keepdim=True)
        return F.normalize(self.query_tower(pooled)), F.normalize(self.item_tower(items))


model = DDP(Towers())
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
sampler = DistributedSampler(pairs, shuffle=True)
loader = DataLoader(pairs, batch_size=8, sampler=sampler, collate_fn=collate, drop_last=True)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for queries, items in loader:
        q, k = model(queries, items)
        loss = F.cross_entropy(q @ gather(k).T / 0.1, torch.arange(len(q)) + rank * len(q))
        opt.zero_grad()
        loss.backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
