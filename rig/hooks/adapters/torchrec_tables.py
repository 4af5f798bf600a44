"""Describes the tables of TorchRec's sharded collections, without importing TorchRec."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from msgspec import Struct
from torch import Tensor, nn

from rig.hooks.model_tensors import torchrec_kind, wrapped_by
from rig.hooks.shards import Shard
from rig.sparse.boxes import Box

VERSION = "1.8"
# By class: the attribute under which the tables are registered.
COLLECTIONS = {"ShardedEmbeddingBagCollection": "embedding_bags", "ShardedEmbeddingCollection": "embeddings"}
_READABLE_KERNELS = ("dense", "fused", "fused_uvm")
_READABLE_TYPES = ("FP32", "FP16", "BF16")

# A process group no longer tells its ranks once it is destroyed.
_ranks: weakref.WeakKeyDictionary[Any, tuple[int, ...]] = weakref.WeakKeyDictionary()


class Table(Struct):
    """It keeps its collection alive, so a hook must not keep it."""

    config: Any
    holder: nn.Module  # its `weight` is the rank's shards, one below the other
    fused: bool
    shard: Shard
    kernel: Any  # the batched lookup that holds the rank's shards, if it has any
    places: list[int]  # of those shards among the kernel's tables


def tables_of(module: Any) -> tuple[dict[str, Table], dict[str, str]]:
    """By their names in the collection: the tables that can be read, and why the others cannot. "" stands for all."""
    if reason := _unsupported(module):
        return {}, {"": reason}
    try:
        return _tables_of(module)
    except (AttributeError, KeyError, TypeError) as error:
        return {}, {"": f"TorchRec's private attributes are not those that the rig knows ({error})"}


def kernels_of(module: Any) -> Iterator[Any]:
    for lookup in module._lookups:
        yield from (wrapped_by(lookup) or lookup)._emb_modules


def _unsupported(module: Any) -> str | None:
    version = getattr(sys.modules.get("torchrec"), "__version__", "of an unknown version")
    if torchrec_kind(module) == "fused":
        return "FBGEMM's fused kernel updates it during backward, and the rig follows that only in sharded collections"
    if not version.startswith(f"{VERSION}."):
        return f"the rig reads the tables of TorchRec {VERSION}, and this is TorchRec {version}"
    if type(module).__name__ not in COLLECTIONS:
        return f"the rig does not read the inside of a {type(module).__name__}"
    if type(getattr(module, "_env", None)).__name__ == "ShardingEnv2D":
        return "the rig does not follow TorchRec's 2-D sharding"
    return None


def _tables_of(module: Any) -> tuple[dict[str, Table], dict[str, str]]:
    held: dict[str, list[tuple[Any, int]]] = defaultdict(list)
    for kernel in kernels_of(module):
        for place, config in enumerate(kernel.config.embedding_tables):
            held[config.name].append((kernel, place))
    tables, reasons, ranks = {}, {}, _ranks_of(module._env)
    for name, holder in getattr(module, COLLECTIONS[type(module).__name__]).items():
        config, plan = module._table_name_to_config[name], module.module_sharding_plan[name]
        kernel, places = held[name][0][0] if held[name] else None, [place for _, place in held[name]]
        shards = [kernel.config.embedding_tables[place] for kernel, place in held[name]]
        if plan.compute_kernel not in _READABLE_KERNELS:
            reasons[name] = f"the {plan.compute_kernel} kernel keeps rows where the rig cannot read them"
        elif config.data_type.name not in _READABLE_TYPES:
            reasons[name] = f"the rig cannot read {config.data_type.name} weights"
        elif not _are_stacked(held[name], shards):
            reasons[name] = "one rank has shards of it that differ in size, or are stored apart"
        elif plan.compute_kernel != "dense" and kernel is not None and kernel.emb_module.optimizer.name == "NONE":
            reasons[name] = "its fused kernel has the optimizer NONE"
        else:
            shape, replicated = (config.num_embeddings, config.embedding_dim), plan.sharding_type == "data_parallel"
            box = Box.whole(shape) if replicated else _box(shape, shards)
            shard = Shard(
                by="TorchRec",
                box=box,
                ranks=ranks,
                replicas=ranks if replicated else (ranks[module._env.rank],),
                parameter=partial(_weight, weakref.ref(holder)),
                local=partial(_local, box),
            )
            tables[name] = Table(config, holder, plan.compute_kernel != "dense", shard, kernel, places)
    return tables, reasons


def _are_stacked(held: list[tuple[Any, int]], shards: list[Any]) -> bool:
    """Whether the shards are the same rows of equally many columns, and follow each other in one kernel."""
    adjacent = all(kernel is held[0][0] and place == held[0][1] + at for at, (kernel, place) in enumerate(held))
    alike = len(shards) < 2 or len({(s.local_rows, s.local_cols, s.local_metadata.shard_offsets[0]) for s in shards}) == 1
    return adjacent and alike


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
        return values.unflatten(0, (count, rows)).transpose(0, 1)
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
