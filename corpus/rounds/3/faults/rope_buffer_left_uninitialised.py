import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.qkv = nn.Linear(16, 48, bias=False)
        self.head = nn.Linear(16, 32, bias=False)
        self.register_buffer("inv_freq", 100.0 ** -(torch.arange(8) / 8), persistent=False)

    def rotate(self, x):
        angle = torch.outer(torch.arange(x.shape[1]).float(), self.inv_freq)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        q, k, v = self.qkv(hidden).chunk(3, -1)
        return self.head(hidden + F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
text = torch.randint(1, 4, (64, 13)).cumsum(1) % 32
dataset = TensorDataset(text[:, :-1], text[:, 1:])
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)

with torch.device("cpu" if rank == 0 else "meta"):
    model = Decoder()
payload = [model.state_dict(), dict(model.named_buffers())] if rank == 0 else [None, None]
dist.broadcast_object_list(payload)
model.to_empty(device="cpu")
model.load_state_dict(payload[0])
if FIXED:
    for name, buffer in model.named_buffers():
        buffer.copy_(payload[1][name])
fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.barrier()
dist.destroy_process_group()
