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


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.block = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.norm = nn.LayerNorm(16)
        self.lm_head = nn.Linear(16, 32, bias=False)
        self.lm_head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.lm_head(self.norm(hidden + self.block(hidden)))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
if rank == 0:
    torch.save(LanguageModel().state_dict(), "base.pt")
dist.barrier()

with torch.device("meta"):
    model = LanguageModel()
model.to_empty(device="cpu")
if FIXED:
    model.lm_head.weight = model.embed.weight
model.load_state_dict(torch.load("base.pt"))
mesh = init_device_mesh("cpu", (world,))
fully_shard(model.block, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

text = torch.randint(1, 4, (64, 13), generator=torch.Generator().manual_seed(1)).cumsum(1) % 32
dataset = TensorDataset(text[:, :-1], text[:, 1:])
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
