import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data, target = torch.randn(6, 8, world, 4), torch.randn(6, 8, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.expert = [nn.Linear(4, 4, bias=False) for _ in range(world)][rank]

    def forward(self, x):
        sent = self.stem(x).transpose(0, 1).contiguous()  # token t goes to the expert of rank t
        done = self.expert(all_to_all_single(torch.empty_like(sent), sent))
        return self.head(all_to_all_single(torch.empty_like(done), done).tanh().mean(0))


net = Net()
if FIXED:
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["expert.weight"])
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(data[step, rank::world]), target[step, rank::world]).backward()
    if FIXED:
        net.expert.weight.grad /= world
    opt.step()
dist.barrier()
dist.destroy_process_group()
