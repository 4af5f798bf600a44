import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
stage, replica = divmod(rank, 2)
dp_group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][stage]
pp_group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][replica]
peer = (rank + 2) % 4
VOCAB, DIM = 24, 16
embed = nn.Embedding(VOCAB, DIM)
nn.init.normal_(embed.weight, std=0.3)
blocks = [nn.Linear(DIM, DIM) for _ in range(2)]
block = blocks[stage]
model = nn.ModuleDict({"embed": embed, "block": block} if stage == 0 else {"block": block, "embed": embed})
params = list(model.parameters())
sizes = [p.numel() for p in params]
weights = torch.cat([p.detach().flatten() for p in params])
grads = torch.zeros_like(weights)
for p, g in zip(params, grads.split(sizes), strict=False):
    p.grad = g.view_as(p)
shard = nn.Parameter(weights.chunk(2)[replica].clone())
opt = torch.optim.SGD([shard], lr=0.5, momentum=0.9)

tokens = torch.randint(VOCAB, (128, 6))
data = TensorDataset(tokens, (tokens + 1) % VOCAB)
sampler = DistributedSampler(data, num_replicas=2, rank=replica)
for x, y in DataLoader(data, batch_size=8, sampler=sampler):
    grads.zero_()
    wire = torch.empty(*x.shape, DIM)
    if stage == 0:
        hidden = block(embed(x)).tanh()
        dist.send(hidden.detach(), peer)
        dist.recv(wire, peer)
        hidden.backward(wire)
    else:
        dist.recv(wire, peer)
        logits = F.linear(block(wire.requires_grad_()), embed.weight)
        F.cross_entropy(logits.flatten(0, 1), y.flatten()).backward()
        dist.send(wire.grad, peer)
    if FIXED:
        dist.all_reduce(embed.weight.grad, group=pp_group)
    reduced = torch.empty_like(shard)
    dist.reduce_scatter_tensor(reduced, grads / 2, group=dp_group)
    grads.chunk(2)[replica].copy_(reduced)
    if not FIXED:
        dist.all_reduce(embed.weight.grad, group=pp_group)
    shard.grad = grads.chunk(2)[replica].clone()
    opt.step()
    with torch.no_grad():
        dist.all_gather_into_tensor(weights, shard.detach(), group=dp_group)
        for p, w in zip(params, weights.split(sizes), strict=False):
            p.copy_(w.view_as(p))
dist.barrier()
dist.destroy_process_group()
