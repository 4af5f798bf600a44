import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_fn
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
DIM, EXPERTS = 8, 4


class MoE(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        self.stem = nn.Linear(6, DIM)
        self.router = nn.Linear(DIM, EXPERTS, bias=False)
        self.head = nn.Linear(DIM, 3)
        weights = torch.randn(EXPERTS, DIM, DIM) * 0.4
        self.experts = nn.Parameter(weights.chunk(mesh.size())[mesh.get_local_rank()].clone())

    def gather(self, x):
        sharded = DTensor.from_local(x, self.mesh, [Shard(0)])
        return sharded.full_tensor(grad_placements=[Partial()]) if FIXED else sharded.full_tensor()

    def forward(self, x):
        size, index = self.mesh.size(), self.mesh.get_local_rank()
        x = self.stem(x)
        scores = self.router(x).softmax(-1)
        top = scores.topk(2)
        gates = self.gather(torch.zeros_like(scores).scatter(1, top.indices, top.values))
        outputs = torch.tanh(torch.einsum("ti,eij->tej", self.gather(x), self.experts))
        mixed = (outputs * gates.chunk(size, 1)[index].unsqueeze(-1)).sum(1)
        return self.head(x + dist_fn.all_reduce(mixed).chunk(size)[index])


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features = torch.randn(64, 6)
data = TensorDataset(features, features[:, :3].argmax(1))
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = MoE(init_device_mesh("cpu", (world,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        for name, p in model.named_parameters():
            if name != "experts":
                dist.all_reduce(p.grad)
            p.grad /= world
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
