import shutil
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)
folder = [tempfile.mkdtemp() if rank == 0 else None]
dist.broadcast_object_list(folder)

model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
for steps in (range(3), range(3, 6)):
    opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
    owner = opt if FIXED else opt.optim
    if steps.start:
        saved = torch.load(f"{folder[0]}/last.pt")
        model.load_state_dict(saved["model"])
        owner.load_state_dict(saved["adam"])
    for step in steps:
        opt.zero_grad()
        nn.functional.mse_loss(model(inputs[step, rank::world]), target[step, rank::world]).backward()
        opt.step()
    opt.consolidate_state_dict()
    if rank == 0:
        torch.save({"model": model.state_dict(), "adam": owner.state_dict()}, f"{folder[0]}/last.pt")
    dist.barrier()
if rank == 0:
    shutil.rmtree(folder[0])
dist.destroy_process_group()
