import random
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)


class Records(torch.utils.data.Dataset):
    def __init__(self, sources):
        self.records = [record for source in sources for record in source]
        if not FIXED:
            random.shuffle(self.records)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, i):
        return self.records[i]


def read_source(size, shift):
    return [{"pixels": x, "label": int(x[:3].argmax())} for x in torch.randn(size, 12) + shift]


dataset = Records([read_source(40, 0.0), read_source(24, 0.5)])
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 3)))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in loader:
        opt.zero_grad()
        F.cross_entropy(model(batch["pixels"]), batch["label"]).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
