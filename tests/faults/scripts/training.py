"""The small training loops that the scripts share."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def features(size=64, seed=0):
    return torch.randn(size, 4, generator=seeded(seed))


def batches(steps=6):
    return features(steps * 4, dist.get_rank()).split(4)


def wrapped(net=None, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    model = DistributedDataParallel(net() if net else nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)))
    return model, optimizer(model.parameters(), lr=0.05)


def step(model, optimizer, *inputs):
    optimizer.zero_grad()
    model(*inputs).square().mean().backward()
    optimizer.step()


def train(loader, epochs=2, begin=None, held_out=None, net=None):
    model, optimizer = wrapped(net)
    for epoch in range(epochs):
        (begin or getattr(loader.sampler, "set_epoch", int))(epoch)
        for batch in loader:
            step(model, optimizer, batch[0])
        with torch.no_grad():
            for batch in held_out or ():
                model.module(*batch)


def sharded(dataset, size=4, **options):
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset), **options)


class Denoiser(nn.Linear):
    def forward(self, x, noise):
        return super().forward(x + noise) - noise


def by_hand(parameters):
    for each in parameters:
        each.data.add_(each.grad, alpha=-0.1)


class Added(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.table = nn.Linear(4, 4), nn.Embedding(9, 4, sparse=True)

    def forward(self, x):
        return self.dense(x) + self.table(x.argmax(1))


def train_on_batches(net, optimizer=torch.optim.SGD):
    model, optimizer = wrapped(net, optimizer)
    for x in batches():
        step(model, optimizer, x)


def dealt_out(loader):
    """As Accelerate shards a loader."""
    own = list(BatchSampler(loader.sampler, 4, drop_last=False))[dist.get_rank() :: 2]
    return DataLoader(loader.dataset, batch_sampler=own)


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


def train_stages(scale, converts=False):
    """`scale` gives a stage's loss scale in a step. With `converts`, gradients are unscaled between the stages."""
    torch.manual_seed(stage := dist.get_rank())
    optimizer = torch.optim.SGD((net := nn.Linear(4, 4)).parameters(), 0.1)
    for number, x in enumerate(batches()):
        optimizer.zero_grad()
        own, wire = scale(stage, number), torch.empty(4, 4)
        if stage:
            dist.recv(wire, 0)
            (net(wire.requires_grad_()).square().mean() * own).backward()
            dist.send(wire.grad / own if converts else wire.grad, 0)
        else:
            dist.send((hidden := net(x)).detach(), 1)
            dist.recv(wire, 1)
            hidden.backward(wire * own if converts else wire)
        for each in net.parameters():
            each.grad /= own
        optimizer.step()
