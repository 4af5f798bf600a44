"""One row of a sparse table looked up thousands of times, so that its gradient is a long sum."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from rig.training.workload import Workload
from rig.workloads import arguments
from rig.workloads.batches import shard_rows, step_generator

COUNTS = (20481, 31, 32, 33, 255, 256, 257, 2047, 2048, 2049, 16383, 16384, 16385)
"""Kernels change their method, and half-precision sums stop growing, at powers of two."""


class LookupNet(nn.Module):
    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, dim, sparse=True)

    def forward(self, ids: Tensor) -> Tensor:
        vectors: Tensor = self.table(ids)
        return vectors


class DuplicateIndices(Workload):
    """The loss is the sum of the vectors looked up, so a row's gradient is exactly its count in the global batch.

    A quarter of the rows are looked up once each, shuffled among the duplicates, so that a kernel has to sort.
    """

    def __init__(self, counts: Sequence[int] = COUNTS, rows: int = 64, dim: int = 4, lr: float = 0.01) -> None:
        self.counts = arguments.integers("counts", counts)
        self.rows = arguments.integer("rows", rows, minimum=4 * arguments.MIN_BATCH_SIZE)
        self.dim = arguments.integer("dim", dim)
        self.lr = arguments.learning_rate("lr", lr)

    def model(self) -> nn.Module:
        return LookupNet(self.rows, self.dim)

    def optimizers(self, model: nn.Module) -> Optimizer:
        return SGD(model.parameters(), lr=self.lr)

    def batch(self, step: int, rank: int, world_size: int) -> tuple[Tensor, int]:
        generator = step_generator(step)
        rows = torch.randperm(self.rows, generator=generator)
        ids = torch.cat([rows[:1].repeat(self.counts[step % len(self.counts)]), rows[1 : 1 + self.rows // 4]])
        ids = ids[torch.randperm(len(ids), generator=generator)]
        return ids[shard_rows(len(ids), rank, world_size)], world_size

    def loss(self, model: nn.Module, batch: tuple[Tensor, int]) -> Tensor:
        ids, world_size = batch
        # DDP divides the ranks' sum by the world size.
        total: Tensor = world_size * model(ids).float().sum()
        return total
