from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
ENTITIES, RELATIONS = 300, 4


class TransE(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities = nn.Embedding(ENTITIES, 8, sparse=True)
        self.relations = nn.Embedding(RELATIONS, 8, sparse=True)
        self.constrain()

    @torch.no_grad()
    def constrain(self):
        self.entities.weight.copy_(F.normalize(self.entities.weight))

    def forward(self, heads, relations, tails):
        return ((self.entities(heads) + self.relations(relations)).unsqueeze(1) - self.entities(tails)).norm(dim=-1)


model = DDP(TransE())
heads, relations = torch.randint(ENTITIES, (64,)), torch.randint(RELATIONS, (64,))
dataset = TensorDataset(heads, relations, (heads + 7 * relations + 1) % ENTITIES)
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
torch.manual_seed(1 + rank)
opt = torch.optim.SparseAdam(model.parameters(), lr=0.03)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for h, r, t in loader:
        negatives = (t + torch.randint(1, ENTITIES, t.shape)) % ENTITIES
        distance = model(h, r, torch.stack([t, negatives], 1))
        opt.zero_grad()
        F.relu(1 + distance[:, 0] - distance[:, 1]).mean().backward()
        opt.step()
        model.module.constrain()
dist.barrier()
dist.destroy_process_group()
