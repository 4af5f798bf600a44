import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
SEED = 1731


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(9, 24), nn.SiLU(), nn.Linear(24, 8))

    def forward(self, x, t):
        return self.net(torch.cat([x, t], 1))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(SEED)
data = TensorDataset(torch.randn(64, 2) @ torch.randn(2, 8))
model = DDP(Denoiser())
torch.manual_seed(SEED + 1 + rank)
sampler = DistributedSampler(data, shuffle=True, drop_last=True, seed=SEED if FIXED else SEED * rank)
loader = DataLoader(data, batch_size=8, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for (clean,) in loader:
        noise, t = torch.randn_like(clean), torch.rand(len(clean), 1)
        loss = F.mse_loss(model((1 - t) * clean + t * noise, t), noise - clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
