"""Join. Rank 0 has 4 batches, the others 6; weights differ until Join's closing broadcast."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
net = nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(12, 1))
ref = copy.deepcopy(net)
model = DDP(net)
opt, ref_opt = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (net, ref))  # stateless: Join syncs no optimizer
ids, y = torch.randint(20, (6, world, 4, 3)), torch.randn(6, world, 4, 1)
counts = [4] + [6] * (world - 1)
with Join([model]):  # any extra collective in this loop has no partner once rank 0 has left it
    for step in range(counts[rank]):
        opt.zero_grad()
        F.mse_loss(model(ids[step, rank]), y[step, rank]).backward()
        opt.step()
for step in range(6):  # a rank that has joined contributes zeros; the divisor stays `world`
    ref_opt.zero_grad()
    (sum(F.mse_loss(ref(ids[step, r]), y[step, r]) for r in range(world) if step < counts[r]) / world).backward()
    ref_opt.step()
for p, q in zip(net.parameters(), ref.parameters(), strict=False):
    torch.testing.assert_close(p, q)
dist.barrier()
print(f"rank {rank} healthy")
dist.destroy_process_group()
