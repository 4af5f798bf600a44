import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class BF16Optimizer:
    def __init__(self, params, lr, max_norm):
        self.params, self.max_norm = list(params), max_norm
        self.masters = [p.detach().to_local().float().requires_grad_() for p in self.params]
        self.inner = torch.optim.AdamW(self.masters, lr=lr)

    @torch.no_grad()
    def step(self):
        for p, master in zip(self.params, self.masters, strict=False):
            master.grad = p.grad.to_local().float()
        if FIXED:
            squares = sum(master.grad.square().sum() for master in self.masters)
            dist.all_reduce(squares)
            nn.utils.clip_grads_with_norm_(self.masters, self.max_norm, squares.sqrt())
        else:
            nn.utils.clip_grad_norm_(self.masters, self.max_norm)
        self.inner.step()
        self.inner.zero_grad()
        for p, master in zip(self.params, self.masters, strict=False):
            p.to_local().copy_(master)
            p.grad = None


x = torch.randn(64, 8)
data = TensorDataset(x, x @ torch.randn(8, 4))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).bfloat16()
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
fully_shard(model, mesh=init_device_mesh("cpu", (world,)), mp_policy=policy)
opt = BF16Optimizer(model.parameters(), lr=0.02, max_norm=0.5)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for xb, yb in loader:
        F.mse_loss(model(xb.bfloat16()).float(), yb).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
