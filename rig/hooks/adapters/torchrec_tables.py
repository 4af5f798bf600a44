"""Describes the tables of TorchRec's sharded collections, without importing TorchRec."""

import sys
import weakref
from collections import defaultdict
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor, nn

from rig.hooks.model_tensors import coarsest, torchrec_kind, wrapped_by
from rig.hooks.shards import Shard
from rig.sparse.boxes import Box

VERSION = "1.8"
# By class: the attribute under which the tables are registered.
COLLECTIONS = {"ShardedEmbeddingBagCollection": "embedding_bags", "ShardedEmbeddingCollection": "embeddings"}
_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}

# By sharded collection: the tables that were frozen before sharding, which leaves no sign of it.
frozen: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
# A process group no longer tells its ranks once it is destroyed.
_ranks: weakref.WeakKeyDictionary[Any, tuple[int, ...]] = weakref.WeakKeyDictionary()


class Table(Struct):
    """It keeps the table's weights alive, so a hook must not keep it."""

    config: Any
    holder: nn.Module  # its `weight` is the rank's shards, one below the other
    shard: Shard
    kernel: Any  # the batched lookup that holds the rank's shards, if it has any
    places: list[int]  # of those shards among the kernel's tables

    @property
    def coarsest(self) -> torch.dtype:
        """Of the dtypes that the table's gradient has on this rank."""
        output = ((self.kernel and self.kernel.config.fused_params) or {}).get("output_dtype")
        kinds = [output] if self.shard.fused else [output, self.config.data_type]
        dtypes = [_DTYPES.get(getattr(kind, "name", ""), torch.float32) for kind in kinds]
        return coarsest(*dtypes)


class KeptTable:
    """A `Table` that keeps no module alive."""

    def __init__(self, table: Table) -> None:
        self._config, self._shard, self._places = table.config, table.shard, table.places
        self._holder = weakref.ref(table.holder)
        self._kernel = None if table.kernel is None else weakref.ref(table.kernel)

    def table(self) -> Table | None:
        """`None` if TorchRec has replaced its modules."""
        holder, kernel = self._holder(), self._kernel and self._kernel()
        if holder is None or (kernel is None and self._kernel is not None):
            return None
        return Table(self._config, holder, self._shard, kernel, self._places)


def tables_of(module: Any) -> tuple[dict[str, Table], dict[str, str]]:
    """By their names in the collection: the tables that can be read, and why the others cannot. "" stands for all."""
    if reason := _unsupported(module):
        return {}, {"": reason}
    try:
        return _tables_of(module)
    except (AttributeError, KeyError, TypeError) as error:
        return {}, {"": f"TorchRec's private attributes are not those that the rig knows ({error})"}


def unknown_version() -> str | None:
    version = getattr(sys.modules.get("torchrec.version"), "__version__", "of an unknown version")
    known = version.startswith(f"{VERSION}.")
    return None if known else f"the rig reads the tables of TorchRec {VERSION}, and this is TorchRec {version}"


def _unsupported(module: Any) -> str | None:
    if torchrec_kind(module) == "fused":
        return "FBGEMM's fused kernel updates it during backward, and the rig follows that only in sharded collections"
    if reason := unknown_version():
        return reason
    if type(module).__name__ not in COLLECTIONS:
        return f"the rig does not read the inside of a {type(module).__name__}"
    if type(getattr(module, "_env", None)).__name__ == "ShardingEnv2D":
        return "the rig does not follow TorchRec's 2-D sharding"
    return None


def _tables_of(module: Any) -> tuple[dict[str, Table], dict[str, str]]:
    held: dict[str, list[tuple[Any, int]]] = defaultdict(list)
    for lookup in module._lookups:
        unwrapped: Any = wrapped_by(lookup) or lookup
        for kernel in unwrapped._emb_modules:
            for place, config in enumerate(kernel.config.embedding_tables):
                held[config.name].append((kernel, place))
    tables, reasons, ranks = {}, {}, _ranks_of(module._env)
    for name, holder in getattr(module, COLLECTIONS[type(module).__name__]).items():
        config, plan = module._table_name_to_config[name], module.module_sharding_plan[name]
        if reason := _unreadable(config, plan):
            reasons[name] = reason
            continue
        kernel, places = held[name][0][0] if held[name] else None, [place for _, place in held[name]]
        shards = [kernel.config.embedding_tables[place] for kernel, place in held[name]]
        if not _are_stacked(held[name], shards):
            reasons[name] = "one rank has shards of it that differ in size, or are stored apart"
            continue
        shape, replicated = (config.num_embeddings, config.embedding_dim), plan.sharding_type == "data_parallel"
        box, fused = Box.whole(shape) if replicated else _box(shape, shards), plan.compute_kernel == "fused"
        shard = Shard(
            by="TorchRec",
            box=box,
            ranks=ranks,
            replicas=ranks if replicated else (ranks[module._env.rank],),
            parameter=partial(_weight, weakref.ref(holder)),
            local=partial(_local, box),
            gradient=(lambda _: None) if fused else attrgetter("grad"),
            fused=fused,
            frozen=name in frozen.get(module, ()),
        )
        tables[name] = Table(config, holder, shard, kernel, places)
    return tables, reasons


def _unreadable(config: Any, plan: Any) -> str | None:
    if plan.compute_kernel not in ("dense", "fused"):
        return f"the {plan.compute_kernel} kernel keeps rows outside the device's memory, where the rig does not read"
    if config.data_type.name not in _DTYPES:
        return f"the rig cannot read {config.data_type.name} weights"
    if getattr(config, "stash_weights", False):
        return "TorchRec frees its weights between forward and backward"
    return None


def _are_stacked(held: list[tuple[Any, int]], shards: list[Any]) -> bool:
    """Whether the shards are the same rows of equally many columns, and follow each other in one kernel."""
    if len(shards) < 2:
        return True
    adjacent = all(kernel is held[0][0] and place == held[0][1] + at for at, (kernel, place) in enumerate(held))
    return adjacent and len({(s.local_rows, s.local_cols, s.local_metadata.shard_offsets[0]) for s in shards}) == 1


def _box(shape: tuple[int, int], shards: list[Any]) -> Box:
    boxes = [Box.at(shape, each.local_metadata.shard_offsets, (each.local_rows, each.local_cols)) for each in shards]
    if not boxes or not boxes[0].numel:
        return Box.at(shape, (0, 0), (0, 0))
    return Box(shape, (boxes[0].ranges[0], tuple(box.ranges[1][0] for box in boxes)))


def _local(box: Box, tensor: Tensor) -> Tensor:
    """A view. With several column shards it is indexed by row, shard and column, which reshapes to `box.sizes`."""
    values, (rows, _), count = tensor.detach(), box.sizes, len(box.ranges[1])
    if not values.numel():
        return values.view(0, 0)
    if count > 1 and values.shape[:1] == (count * rows,):
        return torch.unflatten(values, 0, (count, rows)).transpose(0, 1)
    return values


def _weight(holder: weakref.ref[nn.Module]) -> Tensor | None:
    return None if (module := holder()) is None else module._parameters.get("weight")


def _ranks_of(env: Any) -> tuple[int, ...]:
    if env not in _ranks:
        try:
            _ranks[env] = tuple(dist.get_process_group_ranks(env.process_group))
        except (KeyError, ValueError):
            return tuple(range(env.world_size))
    return _ranks[env]
