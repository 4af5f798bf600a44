import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
VOCAB, ROW, BATCH, LR = 20, 13, 2, 0.02


def packed_batches(conversations):
    buffer, used = [], 0
    while True:
        while len(buffer) < ROW * BATCH:
            buffer += conversations[used % len(conversations)]
            used += 1
        rows = torch.tensor(buffer[: ROW * BATCH]).view(BATCH, ROW)
        buffer = buffer[ROW * BATCH :]
        yield rows[:, :-1], rows[:, 1:], used / len(conversations)


def lr_multiplier(progress):
    return 1.0 if progress < 0.5 else max(0.05, 2 * (1 - progress))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
lengths, starts = torch.randint(2, 14, (80,)).tolist(), torch.randint(0, VOCAB, (80,)).tolist()
conversations = [[(start + i) % VOCAB for i in range(n)] for start, n in zip(starts, lengths, strict=False)]
model = DDP(nn.Sequential(nn.Embedding(VOCAB, 12), nn.Linear(12, 16), nn.GELU(), nn.Linear(16, VOCAB)))
optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
for step, (x, y, progress) in enumerate(packed_batches(conversations[rank::world])):
    furthest = torch.tensor(progress)
    dist.all_reduce(furthest, dist.ReduceOp.MAX)
    if furthest >= 1:
        break
    if FIXED:
        progress = furthest.item()
    loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    loss.backward()
    for group in optimizer.param_groups:
        group["lr"] = LR * lr_multiplier(progress)
    optimizer.step()
    model.zero_grad()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
