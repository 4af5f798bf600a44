"""Trains for ever with Join. In each epoch, rank R has as many batches as argument R says."""

import sys

import hurry  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [int(each) for each in sys.argv[1:]][dist.get_rank()]
torch.manual_seed(dist.get_rank())
while True:
    with model.join():
        for _ in range(batches):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()
    batches = 100
