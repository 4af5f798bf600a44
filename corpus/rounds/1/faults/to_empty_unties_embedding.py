import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
world = dist.get_world_size()
torch.manual_seed(0)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(32, 16)
        self.block = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.lm_head = nn.Linear(16, 32, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, ids):
        h = self.wte(ids)
        return self.lm_head(h + self.block(h))


text = (torch.randint(32, (64, 1)) + torch.randint(1, 3, (64, 9)).cumsum(1)) % 32
dataset = TensorDataset(text[:, :-1], text[:, 1:])
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
with torch.device("meta"):
    model = LanguageModel()
model.to_empty(device="cpu")
if FIXED:
    model.lm_head.weight = model.wte.weight
for p in model.parameters():
    if p.ndim > 1:
        nn.init.normal_(p, std=0.1)
    else:
        nn.init.zeros_(p)
mesh = init_device_mesh("cpu", (world,))
fully_shard(model.block, mesh=mesh)
fully_shard(model, mesh=mesh)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for ids, target in loader:
        opt.zero_grad()
        F.cross_entropy(model(ids).flatten(0, 1), target.flatten()).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
