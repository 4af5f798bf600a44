from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class WordDropout(nn.Embedding):
    def forward(self, words):
        weight = self.weight
        if self.training:
            weight = weight * F.dropout(weight.new_ones(len(weight), 1), 0.25)
        return F.embedding(words, weight)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = WordDropout(40, 12)
        self.rnn = nn.LSTM(12, 16, batch_first=True)
        self.decoder = nn.Linear(16, 40)

    def forward(self, words):
        return self.decoder(self.rnn(self.encoder(words))[0])


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
text = (torch.randint(0, 40, (64, 1)) + torch.randint(1, 3, (64, 9)).cumsum(1)) % 40
dataset = TensorDataset(text[:, :-1], text[:, 1:])
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(LanguageModel())
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
torch.manual_seed(1 + rank)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
