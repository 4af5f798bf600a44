import io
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
        self.bag = nn.EmbeddingBag(30, 4, sparse=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.bag(x))


def train(steps, saved=None):
    net = Net()
    parts = {
        "net": net,
        "dense": torch.optim.Adam(net.head.parameters(), lr=0.05),
        "sparse": torch.optim.SparseAdam(net.bag.parameters(), lr=0.05),
    }
    for key, state in (torch.load(io.BytesIO(saved)) if saved else {}).items():
        parts[key].load_state_dict(state)
    model = DDP(net)
    for step in steps:
        model.zero_grad()
        nn.functional.mse_loss(model(ids[step, rank::world]), target[step, rank::world]).backward()
        parts["sparse"].step()
        parts["dense"].step()
    out = io.BytesIO()
    torch.save({k: parts[k].state_dict() for k in (parts if FIXED else ["net", "dense"])}, out)
    return out.getvalue()


train(range(3, 6), saved=train(range(3)))
dist.barrier()
dist.destroy_process_group()
