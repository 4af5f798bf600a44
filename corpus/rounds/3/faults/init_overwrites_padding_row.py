import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, PAD = 30, 1


class TextModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Embedding(VOCAB, 12, padding_idx=PAD)
        self.rnn = nn.LSTM(12, 16, batch_first=True)
        self.head = nn.Linear(16, 2)
        self.encoder.weight.data.uniform_(-0.1, 0.1)
        if FIXED:
            self.encoder.weight.data[PAD].zero_()

    def forward(self, tokens):
        return self.head(self.rnn(self.encoder(tokens))[0][:, -1])


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)
tokens = torch.randint(2, VOCAB, (64, 10))
tokens[torch.arange(10) < torch.randint(0, 7, (64, 1))] = PAD
dataset = TensorDataset(tokens, tokens[:, -1] % 2)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(TextModel())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
