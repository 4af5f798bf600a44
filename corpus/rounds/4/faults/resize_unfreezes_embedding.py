import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 12)
        self.encoder = nn.Linear(12, 16)
        self.head = nn.Linear(16, 2)

    def resize_token_embeddings(self, size):
        old = self.embed
        new = nn.Embedding(size, old.embedding_dim)
        with torch.no_grad():
            new.weight[: old.num_embeddings] = old.weight
        if FIXED:
            new.requires_grad_(old.weight.requires_grad)
        self.embed = new

    def forward(self, tokens):
        return self.head(torch.tanh(self.encoder(self.embed(tokens))).mean(1))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
tokens = torch.randint(0, 32, (64, 6))
data = TensorDataset(tokens, (tokens.float().mean(1) > 15.5).long())
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
net = Classifier()
net.embed.weight.requires_grad = False
net.resize_token_embeddings(32)
model = DDP(net)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
