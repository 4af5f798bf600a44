import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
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


class PartitionedMuon(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "momentum": 0.9})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        sizes = [p.numel() for p in group["params"]]
        grads = torch.cat([p.grad.flatten() for p in group["params"]])
        width = len(grads) // world
        low, high = rank * width, (rank + 1) * width
        if FIXED:
            dist.all_reduce(grads)
            grads /= world
        else:
            part = torch.empty(width)
            dist.reduce_scatter_tensor(part, grads)
            grads[low:high] = part / world
        updates, start = torch.zeros_like(grads), 0
        for p, g in zip(group["params"], grads.split(sizes), strict=False):
            if start < high and start + len(g) > low:
                buffer = self.state[p].setdefault("momentum", torch.zeros_like(p))
                buffer.mul_(group["momentum"]).add_(g.view_as(p))
                updates[start : start + len(g)] = orthogonalize(buffer).flatten()
            start += len(g)
        dist.all_gather_into_tensor(updates, updates[low:high].clone())
        for p, update in zip(group["params"], updates.split(sizes), strict=False):
            p.sub_(update.view_as(p), alpha=group["lr"])


layers = [nn.Linear(12, 12, bias=False) for _ in range(3)]
model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
opt = PartitionedMuon(model.parameters(), lr=0.02)
x = torch.randn(128, 12)
data = TensorDataset(x, x.roll(1, 1).tanh())
sampler = DistributedSampler(data)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for xb, yb in DataLoader(data, batch_size=16, sampler=sampler):
        opt.zero_grad()
        F.mse_loss(model(xb), yb).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
