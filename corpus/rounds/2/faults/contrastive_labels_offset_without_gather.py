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


class ContrastiveLoss(nn.Module):
    def __init__(self, temperature=0.5, gather_distributed=False):
        super().__init__()
        self.temperature, self.gather_distributed = temperature, gather_distributed

    def forward(self, first, second):
        first, second = F.normalize(first), F.normalize(second)
        if self.gather_distributed:
            from torch.distributed.nn.functional import all_gather

            second = torch.cat(all_gather(second))
        labels = torch.arange(len(first))
        if self.gather_distributed or not FIXED:
            labels = labels + rank * len(first)
        return F.cross_entropy(first @ second.t() / self.temperature, labels)


data = TensorDataset(torch.randn(64, 12))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8)))
criterion = ContrastiveLoss()
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
torch.manual_seed(1 + rank)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        views = torch.cat([x + 0.2 * torch.randn_like(x) for _ in range(2)])
        opt.zero_grad()
        criterion(*model(views).chunk(2)).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
