"""A sparse EmbeddingBag whose bags are all empty in some steps, which gives a gradient with no entries."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.workloads import arguments
from rig.workloads.base import Jagged
from rig.workloads.batches import Bags, Batch, random_bags, step_generator
from rig.workloads.optimizers import adam, for_tables


class BagNet(nn.Module):
    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(rows, dim, mode="sum", sparse=True)
        self.head = nn.Linear(dim, 1)

    def forward(self, bags: Bags) -> Tensor:
        output: Tensor = self.head(self.table(bags.ids, bags.offsets))
        return output.squeeze(1)


class EmptyBags(Jagged):
    """The steps repeat a cycle of three: no empty bag, empty bags in the second half of the batch, only empty bags.

    The global batch cannot depend on the world size. With 2 or more ranks, the last is in the second half.
    """

    def __init__(self, rows: int = 4, dim: int = 300, batch_size: int = 8, lr: float = 0.001) -> None:
        self.rows = arguments.integer("rows", rows)
        self.dim = arguments.integer("dim", dim)
        self.batch_size = arguments.batch_size(batch_size)
        super().__init__(lr)

    def model(self) -> nn.Module:
        return BagNet(self.rows, self.dim)

    def optimizers(self, model: BagNet) -> Sequence[Optimizer]:
        return [for_tables(model.table.parameters(), self.lr), adam(model.head.parameters(), self.lr)]

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        generator = step_generator(step)
        lengths = torch.randint(1, 4, (self.batch_size,), generator=generator)
        first_empty = (self.batch_size, self.batch_size // 2, 0)[step % 3]
        lengths[first_empty:] = 0
        bags = random_bags(lengths, self.rows, generator)
        return Batch((bags,), torch.randn(self.batch_size, generator=generator)).shard(rank, world_size)
