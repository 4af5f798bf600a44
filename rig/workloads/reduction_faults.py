"""Faults in how the ranks' gradients are combined. Each leaves all ranks bit-identical."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rig.workloads import arguments
from rig.workloads.base import Supervised
from rig.workloads.batches import shard_rows, step_generator
from rig.workloads.dlrm import Dlrm

WORDS, TAGS, LONGEST, NO_LABEL = 50, 5, 12, -100


class UnequalLabelCounts(Supervised):
    """A tagger on sentences sorted by length. Each rank averages over its own labels, and the counts differ."""

    def __init__(self, batch_size: int = 24, lr: float = 0.01) -> None:
        self.batch_size = arguments.batch_size(batch_size)
        super().__init__(lr)

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, TAGS))

    def batch(self, step: int, rank: int, world_size: int) -> tuple[Tensor, Tensor]:
        generator = step_generator(step)
        words = torch.randint(WORDS, (self.batch_size, LONGEST), generator=generator)
        lengths = torch.randint(1, LONGEST + 1, (self.batch_size, 1), generator=generator).sort(0).values
        tags = (words % TAGS).masked_fill(torch.arange(LONGEST) >= lengths, NO_LABEL)
        rows = shard_rows(self.batch_size, rank, world_size)
        return words[rows], tags[rows]

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        words, tags = batch
        return F.cross_entropy(model(words).flatten(0, 1).float(), tags.flatten(), ignore_index=NO_LABEL)


class SparseGradSummed(Dlrm):
    """A communication hook divides the dense buckets by the world size, but not the sparse ones."""

    def wrap(self, model: nn.Module, **ddp_options: object) -> nn.Module:
        wrapped = super().wrap(model, **ddp_options)
        if isinstance(wrapped, DistributedDataParallel):
            wrapped.register_comm_hook(None, _reduce)
        return wrapped


def _reduce(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    gradient = bucket.buffer()
    if not gradient.is_sparse:
        gradient.div_(dist.get_world_size())
    future: torch.futures.Future[list[Tensor]] = dist.all_reduce(gradient, async_op=True).get_future()
    return future.then(lambda done: done.value()[0])
