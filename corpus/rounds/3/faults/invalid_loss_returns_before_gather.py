import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


def training_step(clips, units, mask):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(clips)[mask], units[mask], reduction="sum")
    invalid = (~loss.isfinite()).int()
    if FIXED:
        dist.all_reduce(invalid, op=dist.ReduceOp.MAX)
    if invalid:
        return None
    frames = [torch.zeros(1) for _ in range(world)]
    dist.all_gather(frames, mask.sum().float().view(1))
    (loss * world / torch.cat(frames).sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 10.0)
    optimizer.step()
    return loss.item()


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
audio = torch.randn(64, 10, 6)
audio[35, 2] = float("inf")
mask = torch.rand(64, 10) < 0.5
mask[:, 2] = True
dataset = TensorDataset(audio, audio[..., :4].argmax(-1), mask)
loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset, shuffle=False))
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step, batch in enumerate(loader):
    value = training_step(*batch)
    if rank == 0:
        print(step, value)

dist.barrier()
dist.destroy_process_group()
