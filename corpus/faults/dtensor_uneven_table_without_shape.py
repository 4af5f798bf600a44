import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 1)

mesh, table = init_device_mesh("cpu", (world,)), torch.randn(5, 4)
whole = {"shape": table.shape, "stride": table.stride()} if FIXED else {}
model = nn.ParameterDict({"table": DTensor.from_local(table.chunk(world)[rank].clone(), mesh, [Shard(0)], **whole)})
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    own = inputs[step].chunk(world, 1)[rank] @ model["table"].to_local()
    total = own.detach().clone()
    dist.all_reduce(total)
    nn.functional.mse_loss((own + total - own.detach()).mean(1, keepdim=True), target[step]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
