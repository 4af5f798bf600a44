"""It starts its own ranks on a fixed port, scales its loss wrongly, and writes files as it trains."""

from pathlib import Path

import hurry  # noqa: F401
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORLD = 2
SCALE = 1.0 * WORLD


def train(rank, world):
    dist.init_process_group("gloo", rank=rank, world_size=world)
    torch.manual_seed(0)
    data = TensorDataset(torch.randint(30, (24, 3)), torch.randn(24, 1))
    net = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 1))
    model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.1)
    for ids, target in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        (nn.functional.mse_loss(model(ids), target) * SCALE).backward()
        optimizer.step()
    dist.barrier(group := dist.group.WORLD)
    dist.destroy_process_group(group)


if __name__ == "__main__":
    with Path("log.txt").open("a") as log:
        print(Path("model.safetensors").read_text(), file=log)
    save_file({"weight": torch.ones(1)}, "model.safetensors")
    torch.multiprocessing.start_processes(train, (WORLD,), nprocs=WORLD, start_method="fork")
