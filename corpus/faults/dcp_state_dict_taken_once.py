import shutil
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)
folder = [tempfile.mkdtemp() if rank == 0 else None]
dist.broadcast_object_list(folder)

model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
opt = torch.optim.Adam(model.parameters(), lr=0.05)
state = {"model": model.state_dict(), "adam": opt.state_dict()}
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(inputs[step, rank::world]), target[step, rank::world]).backward()
    opt.step()
    if step % 3 == 2:
        if FIXED:
            state["adam"] = opt.state_dict()
        dcp.save(state, checkpoint_id=f"{folder[0]}/{step}")
dist.barrier()
if rank == 0:
    shutil.rmtree(folder[0])
dist.destroy_process_group()
