from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
WARMUP, PERIOD = 5, 3

x = torch.randn(96, 10)
data = TensorDataset(x, x[:, :4].argmax(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 4)))
state = PostLocalSGDState(None, None, start_localSGD_iter=WARMUP, post_local_gradient_allreduce=False)
model.register_comm_hook(state, post_localSGD_hook)
local = torch.optim.SGD(model.parameters(), lr=0.1)
opt = PostLocalSGDOptimizer(local, PeriodicModelAverager(period=PERIOD, warmup_steps=WARMUP))
for epoch in range(2):
    sampler.set_epoch(epoch)
    for xb, yb in loader:
        opt.zero_grad()
        F.cross_entropy(model(xb), yb).backward()
        opt.step()
if rank == 0:
    torch.save(model.module.state_dict(), "local_sgd.pt")
dist.barrier()
dist.destroy_process_group()
