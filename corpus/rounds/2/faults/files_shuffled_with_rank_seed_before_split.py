import random
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
SEED = 7
files = [f"corpus/part_{i:02}.pt" for i in range(12)]
if rank == 0:
    Path("corpus").mkdir(exist_ok=True)
    source = torch.Generator().manual_seed(1)
    for path in files:
        torch.save(torch.randint(1, 4, (16, 9), generator=source).cumsum(1) % 32, path)
dist.barrier()


class FileStream(IterableDataset):
    def __init__(self, paths, seed):
        paths = list(paths)
        random.Random(seed).shuffle(paths)
        self.paths = paths[rank::world]

    def __iter__(self):
        for path in self.paths:
            yield from torch.load(path)


loader = DataLoader(FileStream(files, SEED if FIXED else SEED + rank), batch_size=8)
model = DDP(nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32)))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for batch in loader:
    opt.zero_grad()
    logits = model(batch[:, :-1])
    F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
