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
text = (torch.arange(4000) * 7 + torch.randint(3, (4000,))) % 40
MICRO_BATCHES, BATCH, BLOCK = 12, 4, 16
accumulate = MICRO_BATCHES // world


def get_batch():
    starts = torch.randint(len(text) - BLOCK - 1, (BATCH,))
    rows = torch.stack([text[s : s + BLOCK + 1] for s in starts])
    return rows[:, :-1], rows[:, 1:]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(40, 32), nn.LayerNorm(32)
        self.qkv, self.head = nn.Linear(32, 96), nn.Linear(32, 40)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Dropout(0.1))

    def forward(self, x, y):
        h = self.words(x)
        q, k, v = self.qkv(self.norm(h)).chunk(3, -1)
        h = h + F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 if self.training else 0)
        return F.cross_entropy(self.head(h + self.mlp(h)).flatten(0, 1), y.flatten())


torch.manual_seed(1337 + rank)
model = DDP(GPT())
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(8):
    for micro in range(accumulate):
        model.require_backward_grad_sync = micro == accumulate - 1
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(*get_batch())
        (loss / (accumulate if FIXED else MICRO_BATCHES)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    opt.step()
    opt.zero_grad()
dist.barrier()
dist.destroy_process_group()
