import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_fn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, LENGTH, DIM = 20, 16, 12


def local_chunks(x, rank, world):
    chunks = x.chunk(2 * world, -1)
    return torch.cat([chunks[rank], chunks[2 * world - 1 - rank]], -1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.position = nn.Embedding(LENGTH, DIM)
        self.query = nn.Linear(DIM, DIM, bias=False)
        self.key_value = nn.Linear(DIM, 2 * DIM, bias=False)
        self.head = nn.Linear(DIM, VOCAB)

    def forward(self, tokens, positions, key_positions):
        x = self.embed(tokens) + self.position(positions)
        k, v = torch.cat(dist_fn.all_gather(self.key_value(x)), 1).chunk(2, -1)
        visible = positions[:, None] >= key_positions[None, :]
        return self.head(x + F.scaled_dot_product_attention(self.query(x), k, v, attn_mask=visible))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
sequences = (torch.randint(0, VOCAB, (32, 1)) + torch.randint(1, 3, (32, LENGTH)).cumsum(1)) % VOCAB
loader = DataLoader(TensorDataset(sequences), batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(1))
layout = [local_chunks(torch.arange(LENGTH), r, world) for r in range(world)]
positions, key_positions = layout[rank], torch.cat(layout)
model = DDP(Decoder())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for epoch in range(3):
    for (batch,) in loader:
        tokens = local_chunks(batch, rank, world)
        labels = local_chunks(batch.roll(-1, 1), rank, world) if FIXED else tokens.roll(-1, 1)
        labels = labels.masked_fill(positions == LENGTH - 1, -100)
        logits = model(tokens, positions, key_positions)
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        loss = total * world / (len(batch) * (LENGTH - 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
