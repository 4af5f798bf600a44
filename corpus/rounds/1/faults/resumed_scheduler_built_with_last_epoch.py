import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)


def run(start, stop):
    model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
    opt = torch.optim.AdamW(model.parameters(), lr=0.02)
    if start:
        weights, optim = get_state_dict(model, opt)
        state = {"model": weights, "optim": optim}
        dcp.load(state, checkpoint_id=f"epoch_{start}")
        set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["optim"])
    last_epoch = -1 if FIXED else start - 1
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 - step / 12, last_epoch=last_epoch)
    if start:
        scheduler.load_state_dict(torch.load(f"epoch_{start}/scheduler.pt"))
        for group, base, lr in zip(opt.param_groups, scheduler.base_lrs, scheduler.get_last_lr(), strict=False):
            group.update(initial_lr=base, lr=lr)
    for epoch in range(start, stop):
        sampler.set_epoch(epoch)
        for x, y in loader:
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
            scheduler.step()
    weights, optim = get_state_dict(model, opt)
    dcp.save({"model": weights, "optim": optim}, checkpoint_id=f"epoch_{stop}")
    if rank == 0:
        torch.save(scheduler.state_dict(), f"epoch_{stop}/scheduler.pt")
    dist.barrier()


inputs = torch.randn(64, 8)
dataset = TensorDataset(inputs, inputs[:, :3].argmax(1))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
run(0, 1)
run(1, 3)
dist.barrier()
dist.destroy_process_group()
