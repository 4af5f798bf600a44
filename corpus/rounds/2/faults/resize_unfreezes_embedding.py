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
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.proj = nn.Linear(16, 16)
        self.head = nn.Linear(16, 4)
        self.requires_grad_(False)
        self.lora_a = nn.Linear(16, 4, bias=False)
        self.lora_b = nn.Linear(4, 16, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def add_token(self):
        old = self.embed.weight.data
        self.embed = nn.Embedding(len(old) + 1, old.size(1))
        self.embed.weight.data.copy_(torch.cat([old, old.mean(0, keepdim=True)]))
        return len(old)

    def forward(self, ids, mask):
        x = self.embed(ids)
        x = (self.proj(x) + self.lora_b(self.lora_a(x))).tanh()
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


net = Model()
pad = net.add_token()
if FIXED:
    net.embed.requires_grad_(False)
ids = torch.randint(30, (64, 6)).masked_fill(torch.arange(6) >= torch.randint(3, 7, (64, 1)), pad)
data = TensorDataset(ids, ids[:, 0] % 4)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(net)
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, weight_decay=0.0)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        F.cross_entropy(model(x, x != pad), y).backward()
        opt.step()
if rank == 0:
    torch.save({k: v for k, v in net.state_dict().items() if k.startswith("lora_")}, "adapter.pt")
dist.barrier()
dist.destroy_process_group()
