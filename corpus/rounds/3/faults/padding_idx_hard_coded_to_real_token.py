import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, PAD = 24, 23


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16, padding_idx=PAD if FIXED else 0)
        self.mix = nn.Linear(16, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, tokens):
        mask = (tokens != PAD).unsqueeze(-1)
        hidden = torch.tanh(self.mix(self.embed(tokens))) * mask
        return self.head(hidden.sum(1) / mask.sum(1))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)
tokens = torch.randint(0, PAD, (64, 10))
lengths = torch.randint(5, 11, (64, 1))
tokens[torch.arange(10) >= lengths] = PAD
dataset = TensorDataset(tokens, (tokens < 2).any(1).long())
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(Classifier())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
