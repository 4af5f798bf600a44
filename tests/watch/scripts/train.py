"""A user's script: a sparse table under DDP. `--do 'CODE'` runs CODE after each update."""

import argparse
import os
import sys
from pathlib import Path

import hurry  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--do", default="")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--start", choices=["spawn", "fork"])
parser.add_argument("--launches", type=int, default=1)
parser.add_argument("--out")
options = parser.parse_args()


def train(rank=None, launch=0):
    if rank is not None:
        dist.init_process_group("gloo", Path(f"store-{launch}").absolute().as_uri(), rank=rank, world_size=2)
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = f"cuda:{rank}" if options.device == "cuda" else "cpu"
    torch.manual_seed(0)
    net = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Dropout(options.dropout), nn.Linear(4, 1)).to(device)
    model = DistributedDataParallel(net) if dist.is_initialized() else net
    optimizers = [torch.optim.SparseAdam(net[0].parameters()), torch.optim.Adam(net[2].parameters())]
    for step in range(options.steps):
        ids = torch.randint(30, (options.batch * world, 3), generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        model(ids[rank::world].to(device)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        exec(options.do, {**globals(), **locals()})
    if options.out and rank == 0:
        torch.save([net.state_dict(), [each.state_dict()["state"] for each in optimizers], torch.rand(3)], options.out)
    if dist.is_initialized():
        # Outlives `model`. DDP's reducer would free the group with the GIL held, which gloo's threads may still need.
        group = dist.group.WORLD
        locals().clear()  # before Python 3.13, the dict that `exec` was given a copy of would keep `model` longer
        dist.barrier(group)
        dist.destroy_process_group()


if __name__ == "__main__":
    for launch in range(options.launches if options.start else 0):
        torch.multiprocessing.start_processes(train, (launch,), nprocs=2, start_method=options.start)
    sys.exit(None if options.start else train())
