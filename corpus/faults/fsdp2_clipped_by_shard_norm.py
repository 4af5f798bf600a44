import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(6, 8, 5), torch.randn(6, 8, 1)

model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4))
fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(inputs[step, rank::world]).mean(1, keepdim=True), target[step, rank::world])
    loss.backward()
    gradients = [each.grad if FIXED else each.grad.to_local() for each in model.parameters()]
    factor = (0.05 / nn.utils.get_total_norm(gradients)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor)
    opt.step()
dist.barrier()
dist.destroy_process_group()
