import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
UNFREEZE_AT, LR = 1, 0.2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.backbone(x))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
features = torch.randn(64, 8)
data = TensorDataset(features, features[:, :3].argmax(1))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
net = Net()
if not FIXED:
    net.backbone.requires_grad_(False)
model = DDP(net)
optimizer = torch.optim.SGD(net.head.parameters(), lr=LR)
if FIXED:
    optimizer.add_param_group({"params": net.backbone.parameters(), "lr": 0.0})
for epoch in range(3):
    sampler.set_epoch(epoch)
    if epoch == UNFREEZE_AT:
        if FIXED:
            optimizer.param_groups[1]["lr"] = LR / 2
        else:
            net.backbone.requires_grad_(True)
            optimizer.add_param_group({"params": net.backbone.parameters(), "lr": LR / 2})
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
