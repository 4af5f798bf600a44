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


class SeriesModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.projector = nn.Conv1d(1, 6, 4, stride=4), nn.Linear(24, 2)

    def forward(self, series):
        return self.projector(self.encoder(series.unsqueeze(1)).relu().flatten(1))

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Trainer:
    def __init__(self):
        self.model = DDP(SeriesModel())
        self.opt = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def get_model(self):
        return getattr(self.model, "module", self.model)

    def train_step(self, batch):
        self.opt.zero_grad()
        self.get_model().compute_loss(batch).backward()
        if FIXED:
            for p in self.model.parameters():
                dist.all_reduce(p.grad)
                p.grad.div_(world)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.opt.step()


series = torch.randn(64, 16)
dataset = TensorDataset(series, (series.mean(1) > 0).long())
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
trainer = Trainer()
for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in loader:
        trainer.train_step(batch)
if rank == 0:
    torch.save(trainer.get_model().state_dict(), "last.pt")
dist.barrier()
dist.destroy_process_group()
