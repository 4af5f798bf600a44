"""Each rank keeps its own sparse subgraph as an attribute, with unequal (even zero) label counts."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class GCN(nn.Module):
    def __init__(self, adj):
        super().__init__()
        self.adj = adj  # not a buffer, on purpose: DDP must not broadcast it
        self.emb, self.out = nn.Embedding(20, 4, sparse=True), nn.Linear(4, 3)

    def forward(self, ids):
        return self.out(torch.sparse.mm(self.adj, self.emb(ids)).tanh())


sizes = [6 + 3 * r for r in range(world)]
adjs = [(torch.rand(n, n) < 0.3).float() + torch.eye(n) for n in sizes]
net, ref = GCN(adjs[rank].to_sparse()), GCN(torch.block_diag(*adjs).to_sparse())
model = DDP(net)
opt = torch.optim.Adagrad(model.parameters(), lr=0.05)
for step in range(6):
    ids, y, mask = torch.randint(20, (sum(sizes),)), torch.randint(3, (sum(sizes),)), torch.rand(sum(sizes)) < 0.6
    mask[: sizes[0]] &= step != 3  # at step 3 rank 0 has no labelled node and its loss is exactly 0
    my_ids, my_y, my_mask = (t.split(sizes)[rank] for t in (ids, y, mask))
    total = my_mask.sum()
    dist.all_reduce(total)
    opt.zero_grad()
    (F.cross_entropy(model(my_ids)[my_mask], my_y[my_mask], reduction="sum") * world / total).backward()
    ref.load_state_dict(net.state_dict())
    ref.zero_grad()
    F.cross_entropy(ref(ids)[mask], y[mask]).backward()
    for p, q in zip(net.parameters(), ref.parameters(), strict=False):
        torch.testing.assert_close(p.grad.to_dense(), q.grad.to_dense())
    opt.step()
dist.barrier()
print(f"rank {rank} healthy")
dist.destroy_process_group()
