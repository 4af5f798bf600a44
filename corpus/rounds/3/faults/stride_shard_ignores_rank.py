import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv


class Batcher:
    def __init__(self, triples, queries, passages, size, rank, nranks):
        self.triples = [triples[i] for i in range(rank if FIXED else 0, len(triples), nranks)]
        self.queries, self.passages, self.size = queries, passages, size

    def __iter__(self):
        for start in range(0, len(self.triples), self.size):
            batch = torch.tensor(self.triples[start : start + self.size])
            yield self.queries[batch[:, 0]], self.passages[batch[:, 1:]]


class LateInteraction(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 16)
        self.linear = nn.Linear(16, 8, bias=False)

    def forward(self, query, docs):
        q = F.normalize(self.linear(self.embed(query)), dim=-1)
        d = F.normalize(self.linear(self.embed(docs)), dim=-1)
        return torch.einsum("bqh,bndh->bnqd", q, d).amax(-1).sum(-1)


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
passages = torch.randint(0, 60, (160, 8))
queries = torch.cat([passages[:, :1], torch.randint(0, 60, (160, 3))], 1)
triples = [[i, i, (i + 1 + int(torch.randint(159, ()))) % 160] for i in torch.randperm(160).tolist()]
model = DDP(LateInteraction())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for query, docs in Batcher(triples, queries, passages, 8, rank, world):
    loss = F.cross_entropy(model(query, docs), torch.zeros(len(query), dtype=torch.long))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

dist.barrier()
dist.destroy_process_group()
