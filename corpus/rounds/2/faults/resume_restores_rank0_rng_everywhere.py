import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x = torch.randn(64, 10)
data = TensorDataset(x, x[:, :3].argmax(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
rng_path = f"ckpt/rng_{rank}.pt" if FIXED else "ckpt/rng.pt"


def save(model, opt, epoch):
    Path("ckpt").mkdir(exist_ok=True)
    if rank == 0:
        torch.save({"model": model.module.state_dict(), "opt": opt.state_dict(), "epoch": epoch}, "ckpt/state.pt")
    if FIXED or rank == 0:
        torch.save(torch.get_rng_state(), rng_path)
    dist.barrier()


def run(epochs, resume):
    torch.manual_seed(1234 + rank)
    model = DDP(nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3)))
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    start = 0
    if resume:
        state = torch.load("ckpt/state.pt")
        model.module.load_state_dict(state["model"])
        opt.load_state_dict(state["opt"])
        start = state["epoch"] + 1
        torch.set_rng_state(torch.load(rng_path))
    for epoch in range(start, epochs):
        sampler.set_epoch(epoch)
        for xb, yb in loader:
            opt.zero_grad()
            F.cross_entropy(model(xb), yb).backward()
            opt.step()
        save(model, opt, epoch)


run(1, resume=False)
run(3, resume=True)
dist.barrier()
dist.destroy_process_group()
