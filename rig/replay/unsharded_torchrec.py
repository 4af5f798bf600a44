"""Turns TorchRec's sharded collections back into plain ones, in a reference's copy, and reads their state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rig.replay.pieces import CannotJoin, Pieces, pieces_of
from rig.training import sharded_tables
from rig.training.sharded_tables import is_fused, is_instance, is_sharded_tensor

_KEPT = (
    "training",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


@dataclass(frozen=True)
class FusedSettings:
    optimizer: str  # FBGEMM's name
    lr: float
    eps: float
    plain: bool  # it neither decays the weights nor limits them or their gradients


def weights(model: nn.Module) -> Pieces:
    """Of the tables that are not data-parallel."""
    states = ((prefix, module.state_dict()) for prefix, module in sharded_tables.collections(model))
    found = {prefix + name: each for prefix, state in states for name, each in state.items()}
    return {
        name: pieces_of(each) for name, each in found.items() if hasattr(each, "placements") or is_sharded_tensor(each)
    }


def fused_states(model: nn.Module) -> Pieces:
    """Under the table's name, a space, and FBGEMM's name of the state."""
    found: Pieces = {}
    for name, optimizer, weight in _fused(model):
        for key, state in optimizer.state[weight].items():
            found[f"{name} {key.rpartition('.')[2]}"] = pieces_of(state)
    return found


def fused_settings(model: nn.Module) -> dict[str, FusedSettings]:
    """Of the tables of which this rank has a shard, as the kernel has them now."""
    found = {}
    for name, optimizer, _ in _fused(model):
        kernel, given = optimizer._emb_module, optimizer._emb_module.optimizer_args
        plain = not (given.weight_decay or given.gradient_clipping or given.max_norm)
        found[name] = FusedSettings(kernel.optimizer.value, float(kernel.get_learning_rate()), given.eps, plain)
    return found


def reduce(item: Any) -> Any:
    """What `Snapshot` pickles in place of one of TorchRec's objects, or `None`."""
    if is_instance(item, "torchrec.optim.fused.FusedOptimizer"):
        return _idle_optimizer, ([{**group, "params": []} for group in item.param_groups],)
    if not is_instance(item, "torchrec.distributed.types.ShardedModule"):
        return None
    if "forward" in vars(item):
        raise CannotJoin("a training pipeline has replaced the forward method of TorchRec's collections")
    if item.qcomm_codecs_registry:
        raise CannotJoin("TorchRec quantises the embeddings that it sends")
    match type(item).__name__:
        case "ShardedEmbeddingBagCollection":
            arguments = "EmbeddingBagCollection", item._embedding_bag_configs, {"is_weighted": item._is_weighted}
        case "ShardedEmbeddingCollection":
            arguments = "EmbeddingCollection", item._embedding_configs, {"need_indices": item._need_indices}
        case other:
            raise CannotJoin(f"the rig cannot make an unsharded copy of a {other}")
    state = dict(item.named_parameters()), {key: vars(item)[key] for key in _KEPT}
    fused = [name for name, each in item.named_parameters() if is_fused(each)]
    return _collection, (*arguments, fused), state, None, None, _fill


def _fused(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Each table's name, its kernel's optimizer, and its key in that optimizer's state."""
    for prefix, combined in sharded_tables.fused_optimizers(model).items():
        for path, optimizer in combined.optimizers:
            for name, weight in optimizer.params.items():
                yield prefix + combined.prepend_opt_key(name, path), optimizer, weight


def _idle_optimizer(groups: list[dict[str, Any]]) -> Any:
    from torchrec.optim.fused import EmptyFusedOptimizer

    optimizer = EmptyFusedOptimizer()
    optimizer.param_groups = groups
    return optimizer


def _collection(kind: str, configs: list[Any], options: dict[str, Any], fused: list[str]) -> Any:
    import torchrec

    collection = getattr(torchrec, kind)(configs, device=torch.device("meta"), **options)
    for name in fused:
        collection.get_submodule(name.removesuffix(".weight")).sparse = True
    return collection


def _fill(collection: Any, state: tuple[dict[str, Tensor], dict[str, Any]]) -> None:
    tables, attributes = state
    vars(collection).update(attributes)
    for name, weight in tables.items():
        collection.get_submodule(name.removesuffix(".weight")).weight = weight
        collection._device = weight.device
