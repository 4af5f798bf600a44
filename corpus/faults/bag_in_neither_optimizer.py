import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(30, (6, 8, 3)), torch.randn(6, 8, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(30, 4, sparse=True)
        self.tags = nn.EmbeddingBag(30, 4, sparse=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.users(x[:, 0]) + self.tags(x[:, 1:]))


model = DDP(Net())
tables = (nn.Embedding, nn.EmbeddingBag) if FIXED else nn.Embedding
sparse = torch.optim.SparseAdam([m.weight for m in model.modules() if isinstance(m, tables)])
dense = torch.optim.Adam([p for m in model.modules() if isinstance(m, nn.Linear) for p in m.parameters()])
for step in range(6):
    model.zero_grad()
    nn.functional.mse_loss(model(ids[step, rank::world]), target[step, rank::world]).backward()
    sparse.step()
    dense.step()
dist.barrier()
dist.destroy_process_group()
