"""A click model in the shape of DLRM: sparse EmbeddingBags and dense features, their dot products, and an MLP."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.workloads import arguments
from rig.workloads.base import Jagged
from rig.workloads.batches import Bags, Batch, step_generator
from rig.workloads.optimizers import SPARSE_OPTIMIZERS, adam, for_tables

DENSE_FEATURES = 13


class DlrmNet(nn.Module):
    pairs: Tensor

    def __init__(self, tables: int, rows: int, dim: int, hidden: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, dim, mode="sum", sparse=True) for _ in range(tables))
        for table in self.tables.parameters():
            nn.init.uniform_(table, -(dim**-0.5), dim**-0.5)
        self.register_buffer("pairs", torch.triu_indices(tables + 1, tables + 1, offset=1))
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, hidden), nn.ReLU(), nn.Linear(hidden, dim))
        self.top = nn.Sequential(nn.Linear(dim + self.pairs.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, dense: Tensor, *sparse: Bags) -> Tensor:
        projected = self.bottom(dense)
        vectors = torch.stack([projected, *self.pool(sparse)], dim=1)
        dots = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([projected, dots], dim=1))
        return logits.squeeze(1)

    def pool(self, sparse: Sequence[Bags]) -> list[Tensor]:
        return [table(bags.ids, bags.offsets) for table, bags in zip(self.tables, sparse, strict=True)]


class Dlrm(Jagged):
    """Synthetic clicks, with bags of unequal length whose ids follow a power law. Adam trains the MLPs."""

    criterion = staticmethod(F.binary_cross_entropy_with_logits)

    def __init__(
        self,
        tables: int = 4,
        rows: int = 1000,
        dim: int = 16,
        hidden: int = 32,
        batch_size: int = 64,
        ids_per_bag: int = 8,
        sparse_optimizer: str = "sparse_adam",
        lr: float = 0.01,
    ) -> None:
        self.tables = arguments.integer("tables", tables)
        self.rows = arguments.integer("rows", rows)
        self.dim = arguments.integer("dim", dim)
        self.hidden = arguments.integer("hidden", hidden)
        self.batch_size = arguments.batch_size(batch_size)
        self.ids_per_bag = arguments.integer("ids_per_bag", ids_per_bag)
        self.sparse_optimizer = arguments.choice("sparse_optimizer", sparse_optimizer, SPARSE_OPTIMIZERS)
        super().__init__(lr)

    def model(self) -> nn.Module:
        return DlrmNet(self.tables, self.rows, self.dim, self.hidden)

    def optimizers(self, model: DlrmNet) -> Sequence[Optimizer]:
        dense = [*model.bottom.parameters(), *model.top.parameters()]
        return [for_tables(model.tables.parameters(), self.lr, self.sparse_optimizer), adam(dense, self.lr)]

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        generator = step_generator(step)
        dense = torch.randn(self.batch_size, DENSE_FEATURES, generator=generator)
        sparse = [self._bags(generator) for _ in range(self.tables)]
        first_id_is_even = sparse[0].ids[sparse[0].offsets] % 2 == 0
        clicked = dense[:, 0] + first_id_is_even > 0.5
        return Batch((dense, *sparse), clicked.float()).shard(rank, world_size)

    def _bags(self, generator: torch.Generator) -> Bags:
        lengths = torch.randint(1, self.ids_per_bag + 1, (self.batch_size,), generator=generator)
        # Inverting the distribution function gives id k a chance near 1 / (k + 1), with no table of probabilities.
        uniform = torch.rand(int(lengths.sum()), dtype=torch.float64, generator=generator)
        ids = ((self.rows + 1) ** uniform).long() - 1
        return Bags(ids.clamp(max=self.rows - 1), lengths)
