"""Saves and loads the default checkpoint, and copies checkpoint files between ranks that may share no disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rig import devices
from rig.containers import is_instance
from rig.training import torchrec

_CHUNK = 64 << 20


def save(model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], folder: Path) -> None:
    owners = _owners(model, optimizers, schedulers)
    settings = [[{**group, "params": None} for group in getattr(each, "param_groups", ())] for each in optimizers]
    torch.save(([owner.state_dict() for owner in owners], settings), folder / _own_file())


def load(model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], folder: Path) -> None:
    owners = _owners(model, optimizers, schedulers)
    for optimizer in filter(_is_keyed, optimizers):  # it loads only into state that exists
        optimizer.init_state()  # type: ignore[attr-defined]
        optimizer.zero_grad(set_to_none=True)
    states, settings = torch.load(folder / _own_file(), weights_only=False)  # this process has just written it
    for owner, state in zip(owners, states, strict=True):
        owner.load_state_dict(state)
    for optimizer, saved in zip(optimizers, settings, strict=True):
        if _shard(optimizer) is not optimizer or _is_keyed(optimizer):
            for group, values in zip(optimizer.param_groups, saved, strict=True):
                group.update({**values, "params": group["params"]})


def share(folder: Path, group: dist.ProcessGroup) -> None:
    """Give every rank all files, as a shared folder would. If several ranks wrote one name, the lowest rank wins."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _own_file())
    lists: list[Any] = [None] * group.size()
    with devices.current.suspended():
        dist.all_gather_object(lists, {str(path.relative_to(folder)): path.stat().st_size for path in files}, group)
        sources = {name: (rank, size) for rank in reversed(range(len(lists))) for name, size in lists[rank].items()}
        for name, (rank, size) in sorted(sources.items()):
            _broadcast(folder / name, size, rank, group)


def _broadcast(path: Path, size: int, source: int, group: dist.ProcessGroup) -> None:
    sending = group.rank() == source
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb" if sending else "wb") as file:
        for start in range(0, size, _CHUNK):
            chunk = bytearray(file.read(_CHUNK) if sending else min(_CHUNK, size - start))
            dist.broadcast(torch.frombuffer(chunk, dtype=torch.uint8), source, group)
            if not sending:
                file.write(chunk)


def _owners(model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> list[Any]:
    return [model, *torchrec.fused_optimizers(model).values(), *map(_shard, optimizers), *schedulers]


def _is_keyed(optimizer: Optimizer) -> bool:
    """TorchRec's optimizers leave their settings out of `state_dict`."""
    return is_instance(optimizer, "torchrec.optim.keyed.KeyedOptimizer")


def _shard(optimizer: Optimizer) -> Any:
    """ZeroRedundancyOptimizer has no `state_dict` until it is consolidated, and a rank needs only its own part."""
    return getattr(optimizer, "optim", optimizer) if hasattr(optimizer, "consolidate_state_dict") else optimizer


def _own_file() -> str:
    return f"rig-rank-{dist.get_rank() if dist.is_initialized() else 0}.pt"
