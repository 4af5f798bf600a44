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
triples = torch.randint(40, (6, 8, 3))


class TransE(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities = nn.Embedding(40, 4, sparse=True)
        self.relations = nn.Embedding(40, 4, sparse=True)

    def forward(self, batch):
        head, tail = self.entities(batch[:, ::2]).unbind(1)
        return (head + self.relations(batch[:, 1]) - tail).norm(dim=1).mean()


net = TransE()
model = DDP(net)
opt = torch.optim.SparseAdam(model.parameters(), lr=0.05)
for step in range(6):
    batch = triples[step, rank::world]
    opt.zero_grad()
    model(batch).backward()
    opt.step()
    table = net.entities.weight
    rows = table.grad.coalesce().indices()[0] if FIXED else batch[:, ::2].unique()
    table.data[rows] = nn.functional.normalize(table.data[rows])
dist.barrier()
dist.destroy_process_group()
