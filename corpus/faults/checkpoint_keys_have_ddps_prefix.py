import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, target = torch.randn(2, 6, 8, 4)


def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


saved = {f"module.{key}": each for key, each in build().state_dict().items()}
if FIXED:
    nn.modules.utils.consume_prefix_in_state_dict_if_present(saved, "module.")
net = build()
net.load_state_dict(saved, strict=FIXED)
model = nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(inputs[step, rank::world]), target[step, rank::world]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
