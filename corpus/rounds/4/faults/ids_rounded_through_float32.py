import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

FIXED = "--fixed" in sys.argv
FIRST_ID, CELLS, GENES = 80_000_000, 60, 10


def collate(rows):
    counts = torch.stack([row["counts"] for row in rows])
    columns = [[row["id"], row["tissue"]] for row in rows]
    obs = torch.tensor(columns) if FIXED else torch.Tensor(columns)
    return counts, obs.long()


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.Embedding(CELLS, 6, sparse=True)
        self.tissues = nn.Embedding(3, 6)
        self.decoder = nn.Linear(6, GENES)

    def forward(self, cell, tissue):
        return self.decoder(self.cells(cell) + self.tissues(tissue))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
counts = torch.randn(CELLS, 3) @ torch.randn(3, GENES)
records = [{"id": FIRST_ID + i, "tissue": i % 3, "counts": counts[i]} for i in range(CELLS)]
sampler = DistributedSampler(records, seed=1)
loader = DataLoader(records, batch_size=10, sampler=sampler, collate_fn=collate)
model = DDP(Factors())
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for epoch in range(4):
    sampler.set_epoch(epoch)
    for x, obs in loader:
        optimizer.zero_grad()
        loss = F.mse_loss(model(obs[:, 0] - FIRST_ID, obs[:, 1]), x)
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
