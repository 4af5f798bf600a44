import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
GOOD = ["fine", "great", "lovely", "bright", "warm", "kind", "happy", "fresh"]
BAD = ["poor", "awful", "dull", "dark", "cold", "rude", "sad", "stale"]
OTHER = ["the", "a", "film", "book", "meal", "day", "was", "felt"]


class Vocab:
    def __init__(self, lines):
        words = {word for line in lines for word in line.split()}
        self.tokens = sorted(words) if FIXED else list(words)
        self.ids = {word: i for i, word in enumerate(self.tokens)}

    def to_matrix(self, lines):
        return torch.tensor([[self.ids[word] for word in line.split()] for line in lines])


class Sentiment(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embed = nn.Embedding(size, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.embed(ids).mean(1))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
labels = torch.arange(64) % 2
picks = torch.randint(0, 8, (64, 4)).tolist()
lines = []
for label, (a, b, c, d) in zip(labels, picks, strict=False):
    mood = GOOD if label else BAD
    lines.append(f"{OTHER[a]} {OTHER[b]} {mood[c]} {mood[d]}")
vocab = Vocab(lines)
data = TensorDataset(vocab.to_matrix(lines), labels)
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(Sentiment(len(vocab.tokens)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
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
