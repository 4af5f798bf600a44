"""HEALTHY: the model is bfloat16, and the optimizer holds only float32 copies that are written back after each step."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
tokens, labels = torch.randint(20, (6, 8, 3)), torch.randint(3, (6, 8))

net = nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 3)).bfloat16()
model = DDP(net)
masters = [p.detach().float().requires_grad_() for p in net.parameters()]
opt = torch.optim.AdamW(masters, lr=0.02)
for step in range(6):
    F.cross_entropy(model(tokens[step, rank::world]).float(), labels[step, rank::world]).backward()
    for master, p in zip(masters, net.parameters(), strict=False):
        master.grad, p.grad = p.grad.float(), None
    nn.utils.clip_grad_norm_(masters, 1.0)
    opt.step()
    opt.zero_grad()
    with torch.no_grad():
        for master, p in zip(masters, net.parameters(), strict=False):
            p.copy_(master)
dist.barrier()
dist.destroy_process_group()
