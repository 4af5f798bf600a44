"""The class through which a user describes a model's training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rig.training import checkpoints
from rig.training.strategies import wrap


class Workload(ABC):
    """Describes how to train an unedited model, in four methods. The other methods and the attributes are optional."""

    batch_dim: int = 0
    """The dimension along which DataParallel splits the model's inputs and joins its outputs."""

    rank_local: Sequence[str] = ()
    """Names or glob patterns of tensors that differ by rank on purpose. DDP and the checks ignore them."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build the model. The rig calls `.to(device)` on it, as a training script would."""

    @abstractmethod
    def optimizers(self, model: Any) -> Optimizer | Sequence[Optimizer]:
        """Build the optimizers of the unwrapped model. Under `fsdp` and `torchrec`, it has been sharded in place."""

    @abstractmethod
    def batch(self, step: int, rank: int, world_size: int) -> Any:
        """One rank's share of a step's data, as a pure function. `batch(step, 0, 1)` is the global batch.

        It may have any structure: the rig moves the tensors in it, and casts the floating ones like the weights.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor:
        """The scalar loss. `model` is wrapped as the strategy wraps it; under `dp`, `batch` is the global batch."""

    def wrap(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        """Wrap the model for the strategy. An override can call `super().wrap(model, find_unused_parameters=True)`.

        The options are those of DDP, `fully_shard` and `DistributedModelParallel`, and each strategy takes its own.
        `units` lists the modules that `fsdp` shards separately. `sharding` says how `torchrec` shards each table.
        """
        return wrap(model, self.batch_dim, self.rank_local, ddp_options)

    def train_step(self, model: Any, optimizers: Sequence[Optimizer], batch: Any) -> Tensor | None:
        """Make one update and return its loss. Override it for accumulation, clipping or a gradient scaler."""
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = self.loss(model, batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss

    def schedulers(self, optimizers: Sequence[Optimizer]) -> LRScheduler | Sequence[LRScheduler]:
        """Build learning-rate schedulers. The rig steps each after every `train_step`."""
        return ()

    def scatter(self, inputs: tuple[Any, ...], n: int) -> Sequence[Sequence[Any]] | None:
        """Split the model's positional inputs for at most `n` DataParallel replicas; the rig moves each share.

        `None` leaves it to torch, which cuts every tensor along `batch_dim` and so breaks ids with offsets.
        """
        return None

    def save(
        self, model: Any, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], folder: Path
    ) -> None:
        """For `resume`: write a checkpoint of the unwrapped model into an empty folder. Every rank calls it."""
        checkpoints.save(model, optimizers, schedulers, folder)

    def load(
        self, model: Any, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], folder: Path
    ) -> None:
        """Restore what `save` wrote. It is called on a fresh workload, with fresh objects, after `wrap`."""
        checkpoints.load(model, optimizers, schedulers, folder)
