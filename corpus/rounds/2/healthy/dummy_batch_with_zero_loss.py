from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
PAD = 0

lengths = torch.randint(4, 10, (72, 1))
text = (1 + torch.randint(1, 4, (72, 9)).cumsum(1) % 23).masked_fill(torch.arange(9) >= lengths, PAD)
model = DDP(nn.Sequential(nn.Embedding(24, 16, padding_idx=PAD), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 24)))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
dummy = None
for epoch in range(2):
    order = torch.randperm(len(text), generator=torch.Generator().manual_seed(epoch))
    batches = text[order].split(8)
    for start in range(0, len(batches), world):
        is_dummy = start + rank >= len(batches)
        batch = dummy if is_dummy else batches[start + rank]
        if dummy is None:
            dummy = batch
        target = batch[:, 1:].flatten()
        opt.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), target, ignore_index=PAD, reduction="sum")
        tokens = (target != PAD).sum()
        if is_dummy:
            loss, tokens = loss * 0, tokens * 0
        loss.backward()
        dist.all_reduce(tokens)
        for p in model.parameters():
            p.grad.mul_(world / tokens.item())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
dist.barrier()
dist.destroy_process_group()
