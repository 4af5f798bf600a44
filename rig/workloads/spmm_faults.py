"""The 3x4 sparse product as people first write it. Each of these works on one GPU and fails on several."""

import torch
from torch import Tensor, nn

from rig.workloads.base import Supervised
from rig.workloads.batches import Batch, step_generator
from rig.workloads.spmm import SpmmRegression, by_sample, matrix_3x4, side_by_side


class AttributeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = matrix_3x4().cuda()
        self.head = nn.Linear(6, 4)

    def forward(self, samples: Tensor) -> Tensor:
        output: Tensor = self.head(by_sample(torch.spmm(self.matrix, side_by_side(samples))))
        return output


class UnbatchedNet(AttributeNet):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.head(torch.spmm(self.matrix, x).flatten())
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


class SplitOperand(Supervised):
    """The input is one 4x2 matrix, whose rows DataParallel treats as samples; the sparse matrix stays on cuda:0."""

    def model(self) -> nn.Module:
        return UnbatchedNet()

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        x = torch.randn(4, 2, generator=step_generator(step * world_size + rank))
        return Batch((x,), x.sum(1))


class PlainAttribute(SpmmRegression):
    """The matrix is a plain attribute, which DataParallel does not copy to the replicas' GPUs."""

    def model(self) -> nn.Module:
        return AttributeNet()


class SparseBuffer(SpmmRegression):
    """The matrix is a COO buffer, which DataParallel can copy but DDP cannot broadcast."""

    def model(self) -> nn.Module:
        return BufferNet()
