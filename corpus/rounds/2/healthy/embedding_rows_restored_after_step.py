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
VOCAB, NEW = 33, 32


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.proj = nn.Linear(16, 8).requires_grad_(False)

    def forward(self, ids):
        return self.proj(self.embed(ids).tanh().mean(1))


encoder = TextEncoder()
table = encoder.embed.weight
with torch.no_grad():
    table[NEW] = table[5]
model = DDP(encoder)
original = table.detach().clone()
keep = torch.arange(VOCAB) != NEW
prompts = torch.cat([torch.randint(NEW, (64, 3)), torch.full((64, 1), NEW)], 1)
data = TensorDataset(prompts, 0.3 * torch.randn(8) + 0.05 * torch.randn(64, 8))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
opt = torch.optim.AdamW([table], lr=0.02, weight_decay=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for ids, target in loader:
        F.mse_loss(model(ids), target).backward()
        opt.step()
        opt.zero_grad()
        with torch.no_grad():
            table[keep] = original[keep]
if rank == 0:
    torch.save(table[NEW].detach().clone(), "learned_embedding.pt")
dist.barrier()
dist.destroy_process_group()
