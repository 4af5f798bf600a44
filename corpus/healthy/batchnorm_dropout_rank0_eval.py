"""Per-rank seeds, dropout masks and BatchNorm stats; rank 0 alone evaluates and keeps an EMA."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)  # different init per rank: the DDP constructor broadcasts rank 0's
net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))
model = DDP(net)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
ema = copy.deepcopy(net).requires_grad_(False) if rank == 0 else None
for step in range(6):
    x = torch.randn(8, 6)
    opt.zero_grad()
    F.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
    opt.step()  # running_mean and running_var differ across ranks here, by design
    if rank == 0 and step % 2:
        net.eval()
        with torch.no_grad():
            assert net(torch.randn(5, 6)).isfinite().all()  # the inner module: no collective
            for e, p in zip(ema.parameters(), net.parameters(), strict=False):
                e.lerp_(p, 0.1)
        net.train()
    for p in net.parameters():
        first = p.detach().clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, p)
dist.barrier()
print(f"rank {rank} healthy")
dist.destroy_process_group()
