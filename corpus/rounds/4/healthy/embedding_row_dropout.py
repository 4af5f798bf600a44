from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB = 24


class WordDropEmbedding(nn.Embedding):
    def forward(self, words):
        table = self.weight
        if self.training:
            table = table * F.dropout(table.new_ones(len(table), 1), 0.3)
        return F.embedding(words, table)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = WordDropEmbedding(VOCAB, 10)
        self.rnn = nn.LSTM(10, 12, batch_first=True)
        self.decoder = nn.Linear(12, VOCAB)

    def forward(self, words):
        return self.decoder(self.rnn(self.embed(words))[0])


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
data = TensorDataset((torch.randint(0, VOCAB, (64, 1)) + torch.randint(1, 3, (64, 7)).cumsum(1)) % VOCAB)
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(LanguageModel())
optimizer = torch.optim.SGD(model.parameters(), lr=2.0, weight_decay=1e-6)
torch.manual_seed(1 + rank)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for (words,) in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
