"""Global batches, and how they are split among ranks and replicas."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Bags(NamedTuple):
    """Jagged ids: the concatenated ids of all bags, and each bag's length."""

    ids: Tensor
    lengths: Tensor

    @property
    def offsets(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def take(self, rows: slice) -> "Bags":
        start, stop = int(self.lengths[: rows.start].sum()), int(self.lengths[: rows.stop].sum())
        return Bags(self.ids[start:stop], self.lengths[rows])


Samples = Tensor | Bags | list[Tensor]
"""One input of a model: a sample is a row, a bag or a list's item."""


class Batch(NamedTuple):
    inputs: tuple[Any, ...]
    target: Tensor
    weight: float = 1.0
    """The factor on this shard's mean loss. DDP averages ranks, not samples, so unequal shards need it."""

    def shard(self, rank: int, world_size: int) -> "Batch":
        size = len(self.target)
        rows = shard_rows(size, rank, world_size)
        target = self.target[rows]
        return Batch(_take(self.inputs, rows), target, len(target) * world_size / size)


def step_generator(step: int) -> torch.Generator:
    """The generator of a step's data. Every rank draws the same global batch, without using the global generator."""
    return torch.Generator().manual_seed(step)


def random_bags(lengths: Tensor, rows: int, generator: torch.Generator) -> Bags:
    return Bags(torch.randint(rows, (int(lengths.sum()),), generator=generator), lengths)


def shard_rows(size: int, rank: int, world_size: int) -> slice:
    """A rank's consecutive samples. Shards differ in size by one at most."""
    if size < world_size:
        raise ValueError(f"a batch of {size} samples leaves some of {world_size} ranks empty: lower world_size")
    return slice(size * rank // world_size, size * (rank + 1) // world_size)


def split_inputs(inputs: tuple[Samples, ...], n: int) -> list[tuple[Samples, ...]]:
    """Divide a model's inputs among at most `n` replicas, keeping each bag and each list item whole."""
    first = inputs[0]
    size = len(first.lengths if isinstance(first, Bags) else first)
    n = min(n, size)
    return [_take(inputs, shard_rows(size, replica, n)) for replica in range(n)]


def _take(inputs: tuple[Samples, ...], rows: slice) -> tuple[Samples, ...]:
    return tuple(samples.take(rows) if isinstance(samples, Bags) else samples[rows] for samples in inputs)
