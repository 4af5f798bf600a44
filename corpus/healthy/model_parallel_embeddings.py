"""DLRM-style. Each rank owns a different sparse table (same name and shape) outside DDP."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
tables = nn.ModuleList(nn.EmbeddingBag(20, 4, mode="sum", sparse=True) for _ in range(world))
ref_top = nn.Sequential(nn.Linear(4 * world, 8), nn.Tanh(), nn.Linear(8, 1))
table, top = copy.deepcopy(tables[rank]), DDP(copy.deepcopy(ref_top))
opt = torch.optim.SGD([*table.parameters(), *top.parameters()], lr=0.1)  # one optimizer spans both
ref_opt = torch.optim.SGD([*tables.parameters(), *ref_top.parameters()], lr=0.1)
for _step in range(6):
    ids, y = torch.randint(20, (world, world * 4, 3)), torch.randn(world * 4, 1)
    opt.zero_grad()
    mine = table(ids[rank])  # my table, the whole global batch
    mine.register_hook(lambda g: g / world)  # DDP averages, but all_to_all's backward does not
    got = all_to_all_single(torch.empty_like(mine), mine)  # every table, my slice of the batch
    F.mse_loss(top(torch.cat(got.chunk(world), 1)), y.chunk(world)[rank]).backward()
    opt.step()
    ref_opt.zero_grad()
    F.mse_loss(ref_top(torch.cat([t(i) for t, i in zip(tables, ids, strict=False)], 1)), y).backward()
    ref_opt.step()
    torch.testing.assert_close(table.weight, tables[rank].weight)
    for p, q in zip(top.parameters(), ref_top.parameters(), strict=False):
        torch.testing.assert_close(p, q)
dist.barrier()
print(f"rank {rank} healthy")
dist.destroy_process_group()
