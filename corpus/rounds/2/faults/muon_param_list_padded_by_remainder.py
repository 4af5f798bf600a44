import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


def orthogonalize(g):
    g = g / (g.norm() + 1e-7)
    for _ in range(5):
        a = g @ g.t()
        g = 3.4445 * g + (-4.775 * a + 2.0315 * a @ a) @ g
    return g


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "momentum": 0.9})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        params = group["params"]
        extra = -len(params) % world if FIXED else len(params) % world
        padded = params + [torch.zeros_like(params[-1]) for _ in range(extra)]
        for base in range(0, len(params), world):
            if base + rank < len(params):
                p = params[base + rank]
                buffer = self.state[p].setdefault("momentum", torch.zeros_like(p))
                buffer.mul_(group["momentum"]).add_(p.grad)
                p.sub_(orthogonalize(buffer), alpha=group["lr"])
            dist.all_gather(padded[base : base + world], padded[base + rank].clone())


model = DDP(nn.Sequential(*[m for _ in range(5) for m in (nn.Linear(8, 8, bias=False), nn.Tanh())]))
opt = Muon(model.parameters(), lr=0.02)
x = torch.randn(256, 8)
data = TensorDataset(x, x.flip(1).tanh())
for xb, yb in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
    opt.zero_grad()
    F.mse_loss(model(xb), yb).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
