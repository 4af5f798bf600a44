from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Sampler, TensorDataset


class RepeatedSampler(Sampler):
    def __init__(self, size, rank, world, repeats=3):
        self.size, self.rank, self.world, self.repeats, self.epoch = size, rank, world, repeats, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size // self.world

    def __iter__(self):
        order = torch.randperm(self.size, generator=torch.Generator().manual_seed(self.epoch))
        mine = order.repeat_interleave(self.repeats)[self.rank :: self.world]
        return iter(mine[: len(self)].tolist())


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * torch.empty(1).uniform_(0.8, 1.2) + 0.1 * torch.randn_like(x), y


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features = torch.randn(64, 8)
data = Augmented(features, features[:, :3].argmax(1))
sampler = RepeatedSampler(len(data), rank, world)
loader = DataLoader(data, batch_size=8, sampler=sampler)
torch.manual_seed(1 + rank)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
