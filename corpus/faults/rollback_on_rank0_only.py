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
ids, target = torch.randint(30, (6, 8, 3)), torch.randn(6, 8, 1)

net = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 1))
model = DDP(net)
opt = torch.optim.Adagrad(model.parameters(), lr=0.1)
for step in range(6):
    if step == 1:
        best = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    if step == 3 and (FIXED or rank == 0):
        net.load_state_dict(best)
    opt.zero_grad()
    nn.functional.mse_loss(model(ids[step, rank::world]), target[step, rank::world]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
