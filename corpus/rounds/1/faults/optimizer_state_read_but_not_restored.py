import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)


class TrainState:
    def __init__(self, opt, scheduler):
        self.opt, self.scheduler = opt, scheduler

    def state_dict(self):
        return {"optim": self.opt.state_dict(), "sched": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.opt.load_state_dict(state["optim"])
        self.scheduler.load_state_dict(state["sched"])


def run(stop, resume):
    model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
    opt = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=16)
    train_state, start = TrainState(opt, scheduler), 0
    if resume:
        saved = torch.load("model.pt")
        model.module.load_state_dict(saved["model"])
        start = saved["epoch"]
        state = train_state.state_dict()
        state.update(torch.load("optim.pt"))
        if FIXED:
            train_state.load_state_dict(state)
    for epoch in range(start, stop):
        sampler.set_epoch(epoch)
        for x, y in loader:
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
            scheduler.step()
    if rank == 0:
        torch.save({"model": model.module.state_dict(), "epoch": stop}, "model.pt")
        torch.save(train_state.state_dict(), "optim.pt")
    dist.barrier()


inputs = torch.randn(64, 8)
dataset = TensorDataset(inputs, inputs[:, :3].argmax(1))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
run(stop=2, resume=False)
run(stop=4, resume=True)
dist.barrier()
dist.destroy_process_group()
