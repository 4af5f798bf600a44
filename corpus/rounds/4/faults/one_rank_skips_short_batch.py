import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, BLOCK = 20, 4


class NoAnchors(Exception):
    pass


def draw_blocks(tokens, lengths):
    usable = (lengths > BLOCK).nonzero().flatten()
    if len(usable) == 0:
        raise NoAnchors
    rows = usable[torch.randint(len(usable), (8,))]
    anchors = (torch.rand(8) * (lengths[rows] - BLOCK)).long()
    blocks = tokens[rows].gather(1, anchors[:, None] + torch.arange(BLOCK + 1))
    return blocks[:, 0], blocks[:, 1:]


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
tokens = (torch.randint(0, VOCAB, (40, 1)) + torch.arange(12)) % VOCAB
lengths = torch.randint(6, 13, (40,))
lengths[[4, 13, 15, 26]] = 3
data = TensorDataset(tokens, lengths)
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data, shuffle=False))
model = DDP(nn.Sequential(nn.Embedding(VOCAB, 12), nn.Linear(12, BLOCK * VOCAB)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
torch.manual_seed(1 + rank)
for batch in loader:
    try:
        blocks = draw_blocks(*batch)
    except NoAnchors:
        blocks = None
    ready = torch.tensor(int(blocks is not None))
    if FIXED:
        dist.all_reduce(ready, dist.ReduceOp.MIN)
    if not ready:
        continue
    anchors, targets = blocks
    loss = F.cross_entropy(model(anchors).view(-1, VOCAB), targets.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
