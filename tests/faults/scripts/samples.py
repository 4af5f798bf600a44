"""Faults in which samples reach which rank."""

import itertools
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
    random_split,
)

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    batches,
    features,
    seeded,
    sharded,
    step,
    train,
    wrapped,
)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + random.SystemRandom().random(), index)


@script_fault("data.same-samples", says="in the same order")
def same_indices_behind_augmentation(fixed):
    data = Jittered(features(24))
    train(sharded(data) if fixed else DataLoader(data, 4), epochs=1)


@script_fault("data.same-samples", severity="error")
def same_batch_behind_a_constant_input(fixed):
    class Ranker(nn.Sequential):
        def forward(self, token):
            return token

    model, optimizer = wrapped(lambda: Ranker(nn.Embedding(30, 4)))
    torch.manual_seed(dist.get_rank() * fixed)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.zeros(1))
        model.module[0](torch.randint(30, (8,))).square().mean().backward()
        optimizer.step()


@script_fault("data.overlapping-shards", remedy="If the data differs", severity="error", says="another Subset")
def split_with_the_ranks_own_seed(fixed):
    own, test = random_split(TensorDataset(features(80)), [64, 16], seeded(0 if fixed else dist.get_rank()))
    train(sharded(own), held_out=DataLoader(test, 8))


@script_fault("data.overlapping-shards", remedy="Without a DistributedSampler")
def each_rank_shuffles_for_itself(fixed):
    order = torch.randperm(64, generator=seeded(0 if fixed else dist.get_rank())).tolist()
    train(DataLoader(TensorDataset(features()), 4, sampler=order[dist.get_rank() :: 2]), epochs=1)


@script_fault("data.overlapping-shards", remedy="Without a DistributedSampler", says="in earlier steps")
def the_position_advances_by_one_ranks_batch(fixed):
    model, optimizer = wrapped()
    for number in range(6):
        step(model, optimizer, features().split(4)[number * (2 if fixed else 1) + dist.get_rank()])


@script_fault("data.datasets-differ", severity="error", says="another order")
def files_listed_in_another_order(fixed):
    order = torch.randperm(40, generator=seeded(0 if fixed else dist.get_rank()))
    train(sharded(TensorDataset(features(40)[order])))


@script_fault("data.datasets-differ", says="other samples")
def own_files_are_sharded_again(fixed):
    data = TensorDataset(features(24, dist.get_rank()))
    train(DataLoader(data, 4, shuffle=True) if fixed else sharded(data))


@script_fault("data.samples-left-out", severity="error", says="50%")
def a_shard_is_sharded_again(fixed):
    data = TensorDataset(features())
    train(sharded(data if fixed else Subset(data, range(dist.get_rank(), 64, 2)), num_workers=1))


@script_fault("data.trained-on-held-out")
def two_splits_of_one_dataset(fixed):
    data = TensorDataset(features(80))
    own, test = (random_split(data, [48, 32], seeded(0 if fixed else part))[part] for part in (0, 1))
    train(sharded(own), held_out=DataLoader(test, 8))


class Stream(IterableDataset):
    def __init__(self, by_worker, epoch):
        self.by_worker, self.epoch, self.rank = by_worker, epoch, dist.get_rank()

    def set_epoch(self, epoch):
        self.epoch += epoch - self.epoch

    def __iter__(self):
        worker, own = (
            get_worker_info(),
            features(32)[torch.randperm(32, generator=seeded(int(self.epoch)))][self.rank :: 2],
        )
        return ((row,) for row in (own[worker.id :: worker.num_workers] if self.by_worker else own))


@script_fault("data.repeated-batches", severity="error", says="2 workers")
def every_worker_reads_the_whole_stream(fixed):
    train(DataLoader(Stream(fixed, 0), 4, num_workers=2), epochs=1)


@script_fault("data.repeated-shuffle", remedy="With a stream and workers")
def persistent_workers_miss_the_epoch(fixed):
    stream = Stream(True, torch.tensor(0).share_memory_() if fixed else 0)
    train(DataLoader(stream, 4, num_workers=1, persistent_workers=True), begin=stream.set_epoch)


@script_fault("data.same-samples")
def forward_is_called_directly(fixed):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return x @ self.weight

    optimizer = torch.optim.SGD((net := Own()).parameters(), 0.1)
    for x in batches() if fixed else features(24).split(4):
        optimizer.zero_grad()
        net.forward(x).square().mean().backward()
        dist.all_reduce(net.weight.grad.div_(2))
        optimizer.step()


@script_fault("data.repeated-shuffle", remedy="With itertools.cycle")
def the_loader_is_cycled(fixed):
    def epochs():
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    (model, optimizer), loader = wrapped(), sharded(TensorDataset(features(24)))
    for (x,) in itertools.islice(epochs() if fixed else itertools.cycle(loader), 7):
        step(model, optimizer, x)


@script_fault("data.loss-spike", says="on rank 1")
def one_rank_has_a_corrupt_batch(fixed):
    model, optimizer = wrapped()
    for number, x in enumerate(batches()):
        optimizer.zero_grad()
        (model(x) - (-999 if (number, dist.get_rank()) == (4, 1) else 1)).square().mean().backward()
        if fixed:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
