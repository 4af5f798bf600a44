"""A frozen table inside the optimizer, a head only rank 0 uses, and a head nobody uses."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding.from_pretrained(torch.randn(20, 4), freeze=True)
        self.body = nn.Linear(4, 4)
        self.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(3))

    def forward(self, ids, head):
        return self.heads[head](self.body(self.emb(ids)).tanh())


net = Net()
ref = copy.deepcopy(net)
model = DDP(net, find_unused_parameters=True)
opt, ref_opt = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (net, ref))
for step in range(6):
    ids, y = torch.randint(20, (world, 4)), torch.randn(world, 4, 1)
    heads = [step % 2] + [0] * (world - 1)  # head 1: rank 0 on odd steps; head 2: never
    for o in (opt, ref_opt):
        o.param_groups[0]["lr"] = 0.02 * step  # warm-up from 0: step 0 changes no weight
        o.zero_grad()
    F.mse_loss(model(ids[rank], heads[rank]), y[rank]).backward()
    opt.step()
    (sum(F.mse_loss(ref(ids[r], heads[r]), y[r]) for r in range(world)) / world).backward()
    ref_opt.step()
    for p, q in zip(net.parameters(), ref.parameters(), strict=False):
        torch.testing.assert_close(p, q)
dist.barrier()
print(f"rank {rank} healthy")
dist.destroy_process_group()
