import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class LossScaler:
    def __init__(self, scale):
        self.scale = scale

    def unscale(self, params):
        grads = [p.grad.div_(self.scale) for p in params]
        return torch.tensor(int(not all(g.isfinite().all() for g in grads)))

    def update(self, found_inf):
        if found_inf:
            self.scale /= 2


encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh())
decoder = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
model = encoder if rank == 0 else decoder
opt = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = LossScaler(4096.0)
x = torch.randn(160, 8)
y = 0.4 * x @ torch.randn(8, 1)
y[50] = 30000.0
for xb, yb in DataLoader(TensorDataset(x, y), batch_size=16):
    opt.zero_grad()
    wire = torch.empty(len(xb), 16)
    if rank == 0:
        with torch.autocast("cpu", dtype=torch.float16):
            hidden = model(xb)
        dist.send(hidden.detach().float(), 1)
        dist.recv(wire, 1)
        hidden.backward(wire.half())
    else:
        dist.recv(wire, 0)
        loss = F.mse_loss(model(wire.requires_grad_()), yb)
        (loss * scaler.scale).backward()
        dist.send(wire.grad, 0)
    found_inf = scaler.unscale(model.parameters())
    if not FIXED:
        scaler.update(found_inf)
    dist.all_reduce(found_inf, op=dist.ReduceOp.MAX)
    if FIXED:
        scaler.update(found_inf)
    if not found_inf:
        opt.step()
dist.barrier()
dist.destroy_process_group()
