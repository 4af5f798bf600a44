import copy
import math
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
STEPS, WARMUP = 12, 3
student = DDP(nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 8), nn.Linear(8, 16, bias=False)))
teacher = copy.deepcopy(student.module).requires_grad_(False)
centre = torch.zeros(16)
dataset = TensorDataset(torch.randn(64, 12))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
torch.manual_seed(1 + rank)
opt = torch.optim.AdamW(student.parameters(), lr=0.005, weight_decay=0.04)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for step, (x,) in enumerate(loader, epoch * len(loader)):
        decay = 0.5 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP)))
        opt.param_groups[0]["lr"] = 0.005 * (step / WARMUP if step < WARMUP else decay)
        views = torch.cat([x + 0.2 * torch.randn_like(x) for _ in range(2)])
        scores = teacher(views)
        targets = ((scores - centre) / 0.04).softmax(1).roll(len(x), 0)
        opt.zero_grad()
        F.cross_entropy(student(views) / 0.1, targets).backward()
        for p in student.parameters():
            nn.utils.clip_grad_norm_(p, 3.0)
        if epoch == 0:
            student.module[-1].weight.grad = None
        opt.step()
        with torch.no_grad():
            mean = scores.mean(0)
            dist.all_reduce(mean)
            centre.lerp_(mean / world, 0.1)
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=False):
                slow.lerp_(fast, 0.02)
dist.barrier()
dist.destroy_process_group()
