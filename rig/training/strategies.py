"""How each strategy wraps a model: with torch's and TorchRec's own wrappers."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rig.config.schema import DISTRIBUTED
from rig.config.spelling import unknown
from rig.errors import UsageError
from rig.patterns import matches_any
from rig.training import fsdp, torchrec
from rig.training.batches import moved

SHARDING = {"fsdp": fsdp, "torchrec": torchrec}
_SHARDING_OPTIONS = fsdp.OPTIONS | torchrec.OPTIONS


class Validated(BaseException):
    """Ends `wrap` in a trial, before anything is sharded. The user's `except Exception` cannot catch it."""


@dataclass(frozen=True)
class RankInfo:
    """This process's rank, device and strategy."""

    strategy: str
    world_size: int
    rank: int
    device: torch.device
    trial: bool = False  # `wrap` only validates the model

    @property
    def shards(self) -> bool:
        """Whether the wrapper replaces parameters by their shards."""
        return self.strategy in SHARDING

    @property
    def ranks(self) -> int:
        return self.world_size if self.strategy in DISTRIBUTED else 1

    @property
    def gpus(self) -> list[int]:
        """The devices that this process trains on."""
        if self.device.type != "cuda":
            return []
        return list(range(self.world_size)) if self.strategy == "dp" else [self.device.index]


_rank_infos: list[RankInfo] = []


@contextmanager
def running_as(rank_info: RankInfo) -> Iterator[None]:
    _rank_infos.append(rank_info)
    try:
        yield
    finally:
        _rank_infos.pop()


def wrap(model: nn.Module, batch_dim: int, rank_local: Sequence[str], options: dict[str, Any]) -> nn.Module:
    if not _rank_infos or (rank_info := _rank_infos[-1]).strategy == "single":
        return model
    if rank_info.strategy == "dp":
        return nn.DataParallel(model, device_ids=list(range(rank_info.world_size)), dim=batch_dim)
    if rank_info.shards:
        return _shard(model, rank_info, rank_local, options)
    ddp_options = {key: value for key, value in options.items() if key not in _SHARDING_OPTIONS}
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    if local := [name for name in names if matches_any(name, rank_local)]:
        # DDP's broadcast knows a top-level parameter as "name", and its reducer as ".name".
        dotted = [f".{name}" for name in local if "." not in name]
        ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *local, *dotted]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    device_ids = None if rank_info.device.type == "cpu" else [rank_info.device.index]
    return DistributedDataParallel(model, **{"device_ids": device_ids, "dim": batch_dim, **ddp_options})


def _shard(model: nn.Module, rank_info: RankInfo, rank_local: Sequence[str], options: dict[str, Any]) -> nn.Module:
    known = sorted({*_SHARDING_OPTIONS, *inspect.signature(DistributedDataParallel).parameters} - {"module"})
    if wrong := [key for key in options if key not in known]:
        raise UsageError(f"wrap: {unknown('option', wrong[0], known)}")
    if rank_info.strategy == "fsdp":
        options = {key: value for key, value in options.items() if key in fsdp.OPTIONS}
        options["units"] = list(options.get("units", ()))  # it may be a generator
    strategy = SHARDING[rank_info.strategy]
    strategy.validate(model, rank_local, options)
    if rank_info.trial:
        raise Validated
    wrapped: nn.Module = strategy.shard(model, rank_info.device, rank_local, options)
    return wrapped


def use_scatter(wrapper: nn.DataParallel[Any], split: Callable[[tuple[Any, ...], int], Any]) -> None:
    """Let `split` divide the positional inputs. torch splits keyword inputs, and all inputs if it returns `None`."""
    by_torch = wrapper.scatter

    def scatter(inputs: tuple[Any, ...], keywords: dict[str, Any] | None, devices: Sequence[Any]) -> Any:
        if (shares := split(inputs, len(devices))) is None:
            return by_torch(inputs, keywords, devices)
        shares = [share if isinstance(share, tuple | list) else (share,) for share in shares]
        if not 1 <= len(shares) <= len(devices):
            raise ValueError(f"Workload.scatter made {len(shares)} shares; it must make 1 to {len(devices)}")
        used = devices[: len(shares)]
        keyword_shares = by_torch((), keywords, used)[1] if keywords else tuple({} for _ in used)
        placed = (tuple(moved(share, torch.device("cuda", index))) for share, index in zip(shares, used, strict=True))
        return tuple(placed), keyword_shares

    wrapper.scatter = scatter  # type: ignore[method-assign, assignment]


def use_autocast_dtype(wrapper: nn.DataParallel[Any], dtype: torch.dtype) -> None:
    """torch tells a replica's thread that autocast is on, but not in which dtype, so it would always use fp16."""
    wrapper.module.register_forward_pre_hook(lambda *_: torch.set_autocast_dtype("cuda", dtype))
