from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Sampler, TensorDataset


class RepeatedSampler(Sampler):
    def __init__(self, size, repeats=3):
        self.size, self.repeats, self.epoch = size, repeats, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size // world

    def __iter__(self):
        order = torch.randperm(self.size, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(self.repeats)[rank::world][: len(self)].tolist())


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
images = torch.randn(64, 16)
sampler = RepeatedSampler(len(images))
loader = DataLoader(TensorDataset(images, images[:, :4].argmax(1)), batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
torch.manual_seed(1 + rank)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        x = (x + 0.2 * torch.randn_like(x)) * (torch.rand_like(x) > 0.1)
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
