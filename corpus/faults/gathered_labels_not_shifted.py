import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
pairs = torch.randn(6, 8, 2, 5)

model = DDP(nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(data := pairs.flatten(0, 1), 4, sampler=torch.utils.data.DistributedSampler(data))
for batch in loader:
    opt.zero_grad()
    queries, items = model(batch).unbind(1)
    scores = queries @ torch.cat(all_gather(items.contiguous())).T
    labels = torch.arange(len(queries)) + (rank * len(queries) if FIXED else 0)
    nn.functional.cross_entropy(scores, labels).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
