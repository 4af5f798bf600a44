"""A plain DDP script that trains a few steps whenever the benchmark asks, and answers with their times."""

import argparse
import hashlib
import os
import resource
import time
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
for name in ("tables", "rows", "width", "batch", "hidden"):
    parser.add_argument(f"--{name}", type=int)
for name in ("optimizer", "device", "driver"):
    parser.add_argument(f"--{name}")
options = parser.parse_args()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        bags = (nn.EmbeddingBag(options.rows, options.width, mode="sum", sparse=True) for _ in range(options.tables))
        self.tables, wide = nn.ModuleList(bags), options.hidden
        self.bottom = nn.Sequential(nn.Linear(13, wide), nn.ReLU(), nn.Linear(wide, options.width))
        self.top = nn.Sequential(nn.Linear((options.tables + 1) * options.width, wide), nn.ReLU(), nn.Linear(wide, 1))

    def forward(self, dense, ids):
        looked_up = (table(own) for table, own in zip(self.tables, ids, strict=True))
        return self.top(torch.cat([self.bottom(dense), *looked_up], 1))


def read_bytes():
    """The least that a check of every step must do: hash each gradient, and the weights that it changed."""
    for parameter in net.parameters():
        gradient, weights = parameter.grad, parameter.detach()
        if gradient.is_sparse:
            gradient, weights = gradient._values(), weights.index_select(0, gradient._indices()[0])
        for tensor in (gradient, weights):
            xxhash.xxh3_64_digest(tensor.contiguous().cpu().numpy().data)


def step(extra):
    dense = torch.rand(options.batch, 13, device=options.device)
    ids = torch.randint(options.rows, (options.tables, options.batch, 4), device=options.device)
    began = time.perf_counter()
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = nn.functional.binary_cross_entropy_with_logits(model(dense, ids), dense[:, :1])
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    for parameter in net.parameters() if extra == "sha1" else ():
        hashlib.sha1(parameter.detach().cpu().numpy().data).digest()
    if extra == "read":
        read_bytes()
    loss.item()
    return time.perf_counter() - began


torch.manual_seed(0)
model = net = Model().to(options.device)
if int(os.environ["WORLD_SIZE"]) > 1:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(net, init_sync=False)
torch.manual_seed(int(os.environ["RANK"]))
optimizers = [torch.optim.SGD(net.parameters(), lr=1e-3)]
if options.optimizer == "adam":
    dense = [*net.bottom.parameters(), *net.top.parameters()]
    optimizers = [torch.optim.SparseAdam(net.tables.parameters()), torch.optim.Adam(dense)]

with Client(options.driver) as driver:
    while request := driver.recv():
        times = [step(extra=request[1]) for _ in range(request[0])]
        driver.send((times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
