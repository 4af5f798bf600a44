"""Gradients cross the wire in fp16, and rank 0 evaluates and replaces a checkpoint after each step."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(192, 8), torch.randint(4, (192,)))
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
BATCH = 8
loader = DataLoader(data, batch_size=BATCH, sampler=DistributedSampler(data), drop_last=True)
model.register_comm_hook(None, fp16_compress_hook)
held_out = DataLoader(data, batch_size=64)
for step, (x, y) in enumerate(loader):
    opt.zero_grad()
    F.cross_entropy(model(x), y).backward()
    opt.step()
    if rank == 0:
        with torch.no_grad():
            score = sum(float(F.cross_entropy(model.module(x), y)) for x, y in held_out)
        Path("saved/new").mkdir(parents=True, exist_ok=True)
        torch.save(model.module.state_dict(), "saved/last.tmp")
        Path("saved/last.tmp").replace("saved/last.pt")
        assert torch.load("saved/last.pt").keys() == model.module.state_dict().keys()
        Path("saved/old.pt").unlink(missing_ok=True)
        with Path("saved/log.txt").open("a") as log:
            print(step, score, file=log)
dist.barrier()
dist.destroy_process_group()
