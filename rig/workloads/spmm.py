"""A 3x4 sparse matrix times each 4x2 sample, written so that it trains under every strategy."""

import torch
from torch import Tensor, nn

from rig.workloads import arguments
from rig.workloads.base import Supervised
from rig.workloads.batches import Batch, step_generator
from rig.workloads.sparse_matrix import LAYOUTS, SparseMatrix


def matrix_3x4() -> Tensor:
    indices, values = torch.tensor([[0, 0, 1, 2], [2, 3, 0, 3]]), torch.tensor([1.0, 2.0, 1.0, 3.0])
    return torch.sparse_coo_tensor(indices, values, (3, 4), check_invariants=True).coalesce()


def side_by_side(samples: Tensor) -> Tensor:
    """[batch, 4, 2] to [4, batch * 2], so that one product covers the whole batch."""
    return samples.transpose(0, 1).flatten(1)


def by_sample(product: Tensor) -> Tensor:
    """[3, batch * 2] to [batch, 6]."""
    return product.reshape(3, -1, 2).transpose(0, 1).flatten(1)


class SpmmNet(nn.Module):
    def __init__(self, layout: str) -> None:
        super().__init__()
        # A layer before the product makes the gradient pass through the sparse kernel too.
        self.stem = nn.Linear(2, 2)
        self.matrix = SparseMatrix(matrix_3x4(), layout)
        self.head = nn.Linear(6, 4)

    def forward(self, samples: Tensor) -> Tensor:
        output: Tensor = self.head(by_sample(self.matrix(side_by_side(self.stem(samples)))))
        return output


class SpmmRegression(Supervised):
    """The data that the sparse-product models share."""

    def __init__(self, batch_size: int = 64, lr: float = 0.01) -> None:
        self.batch_size = arguments.batch_size(batch_size)
        super().__init__(lr)

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        samples = torch.randn(self.batch_size, 4, 2, generator=step_generator(step))
        return Batch((samples,), samples.sum(2)).shard(rank, world_size)


class Spmm(SpmmRegression):
    """Samples have a dimension of their own, so DataParallel never splits the one that the product contracts."""

    def __init__(self, layout: str = "coo", batch_size: int = 64, lr: float = 0.01) -> None:
        super().__init__(batch_size, lr)
        self.layout = arguments.choice("layout", layout, LAYOUTS)

    def model(self) -> nn.Module:
        return SpmmNet(self.layout)
