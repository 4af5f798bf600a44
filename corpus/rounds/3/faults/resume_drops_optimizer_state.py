import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.new_empty(x.shape)
        dist.all_to_all_single(out, x.contiguous())
        return out

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad)


def session(start, stop):
    backbone = DDP(nn.Sequential(nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 8)))
    fc = [nn.Linear(8, 4, bias=False) for _ in range(world)][rank]
    optimizer = torch.optim.AdamW([*backbone.parameters(), *fc.parameters()], lr=2e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 12)
    if start:
        common, own = torch.load("backbone.pt"), torch.load(f"fc_{rank}.pt")
        backbone.module.load_state_dict(common["backbone"])
        scheduler.load_state_dict(common["scheduler"])
        fc.load_state_dict(own["fc"])
        if FIXED:
            optimizer.load_state_dict(own["optimizer"])
        optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
    for epoch in range(start, stop):
        sampler.set_epoch(epoch)
        for x, y in loader:
            features = AllToAll.apply(backbone(x).expand(world, -1, -1))
            logits = AllToAll.apply(fc(features)).transpose(0, 1).flatten(1)
            optimizer.zero_grad()
            F.cross_entropy(logits, y).backward()
            fc.weight.grad /= world
            optimizer.step()
            scheduler.step()
    if rank == 0:
        torch.save({"backbone": backbone.module.state_dict(), "scheduler": scheduler.state_dict()}, "backbone.pt")
    own = {"fc": fc.state_dict()}
    if FIXED:
        own["optimizer"] = optimizer.state_dict()
    torch.save(own, f"fc_{rank}.pt")
    dist.barrier()


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
labels = torch.randint(0, 4 * world, (64,))
dataset = TensorDataset(torch.randn(4 * world, 12)[labels] + 0.5 * torch.randn(64, 12), labels)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
session(0, 1)
session(1, 3)

dist.barrier()
dist.destroy_process_group()
