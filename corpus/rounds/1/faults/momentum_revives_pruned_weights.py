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
rank = dist.get_rank()
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(10, 24), nn.Linear(24, 3)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu())


class MagnitudePruner:
    def __init__(self, weight, sparsity):
        self.weight = weight
        self.mask = (weight.detach().abs() > weight.detach().abs().quantile(sparsity)).float()
        weight.register_hook(lambda grad: grad * self.mask)
        self.apply()

    @torch.no_grad()
    def apply(self):
        self.weight.mul_(self.mask)


model = DDP(Net())
inputs = torch.randn(64, 10)
dataset = TensorDataset(inputs, inputs[:, :3].argmax(1))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
pruner = None
for epoch in range(3):
    sampler.set_epoch(epoch)
    if epoch == 1:
        pruner = MagnitudePruner(model.module.fc1.weight, 0.6)
    for x, y in loader:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
        if pruner and FIXED:
            pruner.apply()
if rank == 0:
    torch.save(model.module.state_dict(), "pruned.pt")
dist.barrier()
dist.destroy_process_group()
