"""A dense model for FSDP: a table of words, residual blocks, and one head for each of two tasks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rig.workloads import arguments
from rig.workloads.base import Supervised
from rig.workloads.batches import Batch, step_generator
from rig.workloads.distributed_checkpoint import DistributedCheckpoint

TASKS, WORDS_PER_SAMPLE = 2, 6


class TwoTaskNet(nn.Module):
    def __init__(self, rows: int, dim: int, blocks: int) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(rows, dim)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim)) for _ in range(blocks))
        self.heads = nn.ModuleList(nn.Linear(dim, 1) for _ in range(TASKS))

    def forward(self, words: Tensor, tasks: Tensor) -> Tensor:
        states = self.words(words)
        for block in self.blocks:
            states = states + F.gelu(block(states))
        return torch.stack([self.heads[task](states)[:, 0] * (tasks == task) for task in self.active(tasks)]).sum(0)

    def active(self, tasks: Tensor) -> list[int]:
        return list(range(TASKS))


class SkippingNet(TwoTaskNet):
    def active(self, tasks: Tensor) -> list[int]:
        present: list[int] = tasks.unique().tolist()
        return present


class TwoTasks(DistributedCheckpoint, Supervised):
    """The batch is sorted by task. Every rank runs both heads, and masks the other task's samples."""

    net = TwoTaskNet

    def __init__(self, rows: int = 101, dim: int = 16, blocks: int = 2, batch_size: int = 32, lr: float = 0.01) -> None:
        self.rows = arguments.integer("rows", rows)
        self.dim = arguments.integer("dim", dim)
        self.blocks = arguments.integer("blocks", blocks)
        self.batch_size = arguments.batch_size(batch_size)
        super().__init__(lr)

    def model(self) -> nn.Module:
        return self.net(self.rows, self.dim, self.blocks)

    def wrap(self, model: Any, **ddp_options: Any) -> nn.Module:
        return super().wrap(model, **{"units": model.blocks, **ddp_options})

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        words = torch.randint(self.rows, (self.batch_size, WORDS_PER_SAMPLE), generator=step_generator(step))
        tasks = torch.arange(self.batch_size) * TASKS // self.batch_size
        target = (words % (2 + tasks[:, None]) == 0).float().mean(1)
        return Batch((words, tasks), target).shard(rank, world_size)


class TwoTasksSkippedHead(TwoTasks):
    """A rank runs only the heads of its own samples. The heads have equal sizes, so FSDP mixes their gradients."""

    net = SkippingNet
