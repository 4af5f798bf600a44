import shutil
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)
folder = [tempfile.mkdtemp() if rank == 0 else None]
dist.broadcast_object_list(folder)

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(inputs[step, rank::world]), target[step, rank::world]).backward()
    opt.step()
weights = {key: each if FIXED else each.to_local() for key, each in model.state_dict().items()}
dcp.save({"model": weights}, checkpoint_id=folder[0])
dist.barrier()
if rank == 0:
    shutil.rmtree(folder[0])
dist.destroy_process_group()
