"""The 3x4 sparse product as people first write it. Each of these works on one GPU and fails on several."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.training.workload import Workload
from rig.workloads import arguments
from rig.workloads.batches import Batch, step_generator
from rig.workloads.optimizers import adam
from rig.workloads.spmm import SpmmRegression, by_sample, matrix_3x4, side_by_side


class UnbatchedNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = matrix_3x4().cuda()
        self.head = nn.Linear(6, 4)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.head(torch.spmm(self.matrix, x).flatten())
        return output


class AttributeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = matrix_3x4().cuda()
        self.head = nn.Linear(6, 4)

    def forward(self, samples: Tensor) -> Tensor:
        output: Tensor = self.head(by_sample(torch.spmm(self.matrix, side_by_side(samples))))
        return output


class BufferNet(nn.Module):
    matrix: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix_3x4())
        self.head = nn.Linear(6, 4)

    def forward(self, samples: Tensor) -> Tensor:
        output: Tensor = self.head(by_sample(torch.spmm(self.matrix, side_by_side(samples))))
        return output


class SplitOperand(Workload):
    """The input is one 4x2 matrix, whose rows DataParallel takes for samples; the sparse matrix stays on cuda:0."""

    def __init__(self, lr: float = 0.01) -> None:
        self.lr = arguments.learning_rate("lr", lr)

    def model(self) -> nn.Module:
        return UnbatchedNet()

    def optimizers(self, model: nn.Module) -> Optimizer:
        return adam(model.parameters(), self.lr)

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        x = torch.randn(4, 2, generator=step_generator(step * world_size + rank))
        return Batch((x,), x.sum(1))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(*batch.inputs), batch.target)


class PlainAttribute(SpmmRegression):
    """The matrix is a plain attribute, which DataParallel does not copy to the replicas' GPUs."""

    def model(self) -> nn.Module:
        return AttributeNet()


class SparseBuffer(SpmmRegression):
    """The matrix is a COO buffer, which DataParallel can copy but DDP cannot broadcast."""

    def model(self) -> nn.Module:
        return BufferNet()
