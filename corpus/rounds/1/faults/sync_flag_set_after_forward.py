import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ACCUM, B, T, VOCAB = 4, 4, 8, 32


class TokenLoader:
    def __init__(self, tokens):
        self.tokens, self.position = tokens, B * T * rank

    def next_batch(self):
        chunk = self.tokens[self.position : self.position + B * T + 1]
        self.position += B * T * world
        return chunk[:-1].view(B, T), chunk[1:].view(B, T)


loader = TokenLoader(torch.randint(1, 4, (4096,)).cumsum(0) % VOCAB)
model = DDP(nn.Sequential(nn.Embedding(VOCAB, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, VOCAB)))
opt = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.9, 0.95))
for step in range(8):
    opt.zero_grad()
    total = torch.zeros(())
    for micro in range(ACCUM):
        x, y = loader.next_batch()
        if FIXED:
            model.require_backward_grad_sync = micro == ACCUM - 1
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) / ACCUM
        total += loss.detach()
        model.require_backward_grad_sync = micro == ACCUM - 1
        loss.backward()
    dist.all_reduce(total)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    if rank == 0:
        print(step, total.item() / world)
dist.barrier()
dist.destroy_process_group()
