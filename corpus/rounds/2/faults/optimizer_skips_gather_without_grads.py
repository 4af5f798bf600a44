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


class DistributedAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        own = group["params"][rank]
        if own.grad is None and not FIXED:
            return
        update = torch.zeros_like(own)
        if own.grad is not None:
            total = self.state[own].setdefault("sum", torch.zeros_like(own))
            total.add_(own.grad.square())
            update = own.grad / (total.sqrt() + 1e-8)
        updates = [torch.empty_like(update) for _ in range(world)]
        dist.all_gather(updates, update)
        for p, u in zip(group["params"], updates, strict=False):
            p.sub_(u, alpha=group["lr"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(8, 8, bias=False)
        self.decoder = nn.Linear(8, 8, bias=False)

    def forward(self, x, y, reconstruct):
        hidden = self.trunk(x)
        loss = F.cross_entropy(hidden, y)
        return loss + F.mse_loss(self.decoder(hidden), x) if reconstruct else loss


x = torch.randn(128, 8)
data = TensorDataset(x, x.argmax(1))
model = DDP(Net(), find_unused_parameters=True)
opt = DistributedAdagrad(model.parameters(), lr=0.05)
for step, (xb, yb) in enumerate(DataLoader(data, batch_size=8, sampler=DistributedSampler(data))):
    opt.zero_grad()
    model(xb, yb, reconstruct=step % 4 != 3).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
