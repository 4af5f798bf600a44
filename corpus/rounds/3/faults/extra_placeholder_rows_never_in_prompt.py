import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, NUM_VECTORS = 40, 4
placeholders = list(range(VOCAB, VOCAB + NUM_VECTORS))


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB + NUM_VECTORS, 12)
        self.rnn = nn.GRU(12, 12, batch_first=True)
        self.proj = nn.Linear(12, 6)

    def forward(self, ids):
        return self.proj(self.rnn(self.embed(ids))[0].mean(1))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
encoder = TextEncoder().requires_grad_(False)
table = encoder.embed.weight
table[placeholders] = table[7].clone()
table.requires_grad_(True)
original = table.detach().clone()

concept = torch.tensor(placeholders if FIXED else placeholders[:1])
prompts = torch.cat([torch.randint(0, VOCAB, (64, 4)), concept.expand(64, -1)], 1)
latents = 0.3 * torch.randn(6) + 0.05 * torch.randn(64, 6)
dataset = TensorDataset(prompts, latents)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(encoder)
optimizer = torch.optim.AdamW([table], lr=5e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for ids, latent in loader:
        loss = F.mse_loss(model(ids), latent)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            table[:VOCAB] = original[:VOCAB]

if rank == 0:
    torch.save(table[placeholders].detach(), "learned_embeds.pt")

dist.barrier()
dist.destroy_process_group()
