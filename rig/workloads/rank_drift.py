"""A learning-rate schedule that only one rank follows."""

from collections.abc import Sequence

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR

from rig.workloads import arguments
from rig.workloads.spmm import Spmm


class RankDrift(Spmm):
    """One rank halves its learning rate. DDP averages only gradients, so the ranks diverge without an error."""

    def __init__(self, rank: int = 1, from_step: int = 3, batch_size: int = 64, lr: float = 0.01) -> None:
        super().__init__(batch_size=batch_size, lr=lr)
        self.rank = arguments.integer("rank", rank, minimum=0)
        self.from_step = arguments.integer("from_step", from_step)

    def schedulers(self, optimizers: Sequence[Optimizer]) -> Sequence[LRScheduler]:
        rank = dist.get_rank() if dist.is_initialized() else 0
        milestones = [self.from_step] if rank == self.rank else []
        return [MultiStepLR(optimizer, milestones, gamma=0.5) for optimizer in optimizers]
