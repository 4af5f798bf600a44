import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)
THETA = {"local": 3.0, "sliding": 10.0, "chunked": 30.0, "strided": 100.0, "dilated": 300.0, "sink": 1e3, "full": 1e4}
LAYER_TYPES = [*list(THETA), "local"]


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        for kind in sorted(set(LAYER_TYPES)) if FIXED else list(set(LAYER_TYPES)):
            self.register_buffer(f"{kind}_inv_freq", THETA[kind] ** -(torch.arange(4) / 4), persistent=False)

    def forward(self, x, kind):
        angle = torch.arange(x.shape[1])[:, None] * getattr(self, f"{kind}_inv_freq")
        a, b = x.chunk(2, -1)
        return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rotary, self.head = nn.Embedding(20, 8), Rotary(), nn.Linear(8, 20)
        self.layers = nn.ModuleList(nn.Linear(8, 24, bias=False) for _ in LAYER_TYPES)

    def forward(self, ids):
        h = self.embed(ids)
        for layer, kind in zip(self.layers, LAYER_TYPES, strict=False):
            q, k, v = layer(F.rms_norm(h, (8,))).chunk(3, -1)
            h = h + F.scaled_dot_product_attention(self.rotary(q, kind), self.rotary(k, kind), v, is_causal=True)
        return self.head(h)


model = DDP(Decoder())
text = (torch.randint(20, (64, 1)) + torch.randint(1, 3, (64, 11)).cumsum(1)) % 20
dataset = TensorDataset(text[:, :-1], text[:, 1:])
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
opt = torch.optim.AdamW(model.parameters(), lr=0.005)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for ids, target in loader:
        opt.zero_grad()
        F.cross_entropy(model(ids).flatten(0, 1), target.flatten()).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
