import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(30, (6, 8, 3)), torch.randn(6, 8, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(30, 4, sparse=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.bag(x))


net = Net()
model = DDP(net)
hook = default_hooks.allreduce_hook if FIXED else default_hooks.fp16_compress_hook
model.register_comm_hook(None, hook)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x, y = ids[step, rank::world], target[step, rank::world]
    opt.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
