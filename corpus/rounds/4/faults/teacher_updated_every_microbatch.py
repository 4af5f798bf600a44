import copy
import sys
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
ACCUMULATE, OUT = 4, 10


@torch.no_grad()
def update_targets(teacher, student, center, outputs):
    for t, s in zip(teacher.parameters(), student.parameters(), strict=False):
        t.lerp_(s, 0.1)
    mean = torch.cat(outputs).mean(0)
    dist.all_reduce(mean)
    center.lerp_(mean / dist.get_world_size(), 0.1)
    outputs.clear()


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
data = TensorDataset(torch.randn(128, 8))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, OUT))
teacher = copy.deepcopy(net).requires_grad_(False).eval()
student = DDP(net)
center, outputs = torch.zeros(OUT), []
optimizer = torch.optim.AdamW(student.parameters(), lr=0.01)
torch.manual_seed(1 + rank)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x,) in enumerate(loader):
        boundary = (i + 1) % ACCUMULATE == 0
        first, second = x + 0.2 * torch.randn_like(x), x + 0.2 * torch.randn_like(x)
        with torch.no_grad():
            outputs.append(teacher(torch.cat([first, second])))
            targets = ((outputs[-1] - center) / 0.04).softmax(-1)
        with nullcontext() if boundary else student.no_sync():
            loss = F.cross_entropy(student(torch.cat([second, first])) / 0.1, targets)
            (loss / ACCUMULATE).backward()
        if boundary:
            optimizer.step()
            optimizer.zero_grad()
        if boundary or not FIXED:
            update_targets(teacher, net, center, outputs)
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
