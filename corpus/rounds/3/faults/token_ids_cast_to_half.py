import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, input_ids, weights):
        return self.head((self.embed(input_ids) * weights.unsqueeze(-1)).mean(1))


class Engine(nn.Module):
    def __init__(self, network, dtype):
        super().__init__()
        self.network = network
        self.dtype = dtype

    def prepare(self, value):
        if torch.is_tensor(value) and (not FIXED or value.is_floating_point()):
            return value.to(self.dtype)
        return value

    def forward(self, *args, **kwargs):
        with torch.autocast("cpu", dtype=self.dtype):
            return self.network(*map(self.prepare, args), **kwargs).float()


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)
tokens = torch.randint(0, 50, (64, 6))
dataset = TensorDataset(tokens, torch.rand(64, 6), tokens[:, 0] % 2)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(Engine(Encoder(), torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for ids, weights, y in loader:
        loss = F.cross_entropy(model(ids, weights), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
