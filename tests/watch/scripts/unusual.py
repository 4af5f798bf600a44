"""Arguments: `alone`, `asks` for its rank, `sliced` batches, updates `by-hand`, `direct` calls of forward, `summed`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

if distributed := "alone" not in sys.argv or ("asks" in sys.argv and "RANK" in os.environ):
    dist.init_process_group("gloo")
rank, world = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
torch.manual_seed(0)
data, net = torch.randn(48, 4), torch.nn.Linear(4, 1)
optimizer = None if "by-hand" in sys.argv else torch.optim.SGD(net.parameters(), 0.1)
for x in DataLoader(data, 8) if "sliced" in sys.argv else data.split(8):
    (net.forward if "direct" in sys.argv else net)(x[rank::world]).square().mean().backward()
    for each in net.parameters():
        if distributed:
            dist.all_reduce(each.grad.div_(1 if "summed" in sys.argv else world))
        if optimizer is None:
            each.data -= 0.1 * each.grad
            each.grad.zero_()
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()
if distributed:
    dist.barrier()
    dist.destroy_process_group()
