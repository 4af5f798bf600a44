"""`save` and `load` with `torch.distributed.checkpoint`, whose files any number of ranks can load."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rig.training import torchrec


class DistributedCheckpoint:
    """For a workload that has no schedulers. torch's package is slow to import, so only the methods do."""

    def save(
        self, model: Any, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], folder: Path
    ) -> None:
        from torch.distributed.checkpoint.state_dict_saver import save

        save(_state(model, optimizers), checkpoint_id=folder)

    def load(
        self, model: Any, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], folder: Path
    ) -> None:
        from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict
        from torch.distributed.checkpoint.state_dict_loader import load

        # Flattening drops a table of which the rank has no shard, and torch then takes the files for an older format.
        planner = DefaultLoadPlanner(flatten_sharded_tensors=False)
        load(state := _state(model, optimizers), checkpoint_id=folder, planner=planner)  # it writes into the tensors
        for number, optimizer in enumerate(optimizers):
            set_optimizer_state_dict(model, optimizer, state[f"optimizer {number}"])


def _state(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    fused = {path: optimizer.state_dict() for path, optimizer in torchrec.fused_optimizers(model).items()}
    others = {f"optimizer {number}": get_optimizer_state_dict(model, each) for number, each in enumerate(optimizers)}
    return {"model": model.state_dict(), "fused": fused, **others}
