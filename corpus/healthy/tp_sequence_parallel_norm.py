"""Tensor parallel. The ranks must see the same batch, and the norm's gradient is a partial sum on each."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
tokens, target = torch.randint(20, (6, 3, 4)), torch.randn(6, 3, 4, 1)

model = nn.Sequential(nn.Embedding(20, 6), nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
plan = {
    "0": ColwiseParallel(output_layouts=Shard(1)),
    "1": SequenceParallel(),
    "2": ColwiseParallel(input_layouts=Shard(1)),
    "4": RowwiseParallel(),
}
parallelize_module(model, init_device_mesh("cpu", (world,)), plan)
opt = torch.optim.Adam(model.parameters(), lr=0.05)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(tokens[step]), target[step]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
