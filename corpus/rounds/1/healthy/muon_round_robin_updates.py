from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


def orthogonalize(g):
    x = g / (g.norm() + 1e-7)
    for _ in range(6):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "momentum": 0.9})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for i, p in enumerate(group["params"]):
                if i % world == rank:
                    buf = self.state[p].setdefault("momentum", torch.zeros_like(p))
                    buf.lerp_(p.grad, 1 - group["momentum"])
                    p.sub_(orthogonalize(buf), alpha=group["lr"])
            for i, p in enumerate(group["params"]):
                dist.broadcast(p.detach(), i % world)


model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)))
inputs = torch.randn(64, 8)
dataset = TensorDataset(inputs, inputs[:, :3].argmax(1))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
muon = Muon([p for p in model.parameters() if p.ndim == 2], lr=0.03)
adam = torch.optim.AdamW([p for p in model.parameters() if p.ndim < 2], lr=0.005)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        muon.step()
        adam.step()
dist.barrier()
dist.destroy_process_group()
