import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(96, 5), torch.randn(96, 1))

model = DDP(nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data))
for index, (inputs, target) in enumerate(loader):
    if index % 2 == 0 or not FIXED:
        opt.zero_grad()
    (nn.functional.mse_loss(model(inputs), target) / 2).backward()
    if index % 2 == 1:
        opt.step()
dist.barrier()
dist.destroy_process_group()
