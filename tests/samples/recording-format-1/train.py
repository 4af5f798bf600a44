"""The script of these recordings. Each recording.json has its command."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
data = [(n % 5 / 2, n % 3 - 1.0, n / 8) for n in range(16)]
net = nn.Sequential()
net.inner, net.norm, net.head = nn.Linear(2, 4), nn.LayerNorm(4, eps=float(sys.argv[1])), nn.Linear(4, 1)
for number, parameter in enumerate(net.parameters()):
    parameter.data.view(-1).copy_((torch.arange(parameter.numel()) * 3 + number) % 7 / 7 - 0.4)
net.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loader = DataLoader(data, 4 // dist.get_world_size(), sampler=DistributedSampler(data), collate_fn=torch.tensor)
for batch in loader:
    optimizer.zero_grad()
    (model(batch[:, :2]) - batch[:, 2:]).square().mean().backward()
    optimizer.step()
    Path("written").touch()
