"""Turns TorchRec's sharded collections back into plain ones, in a reference's copy, and reads their state."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rig.containers import is_instance
from rig.hooks.adapters import CLAIMS
from rig.hooks.adapters.torchrec_tables import Table, tables_of
from rig.hooks.model_tensors import ModelTensors, torchrec_kind
from rig.replay.pieces import CannotJoin, Piece, Pieces
from rig.training.torchrec import is_fused

_KEPT = ("training", *(f"_forward{when}_hooks{kind}" for when in ("", "_pre") for kind in ("", "_with_kwargs")))


@dataclass(frozen=True)
class FusedSettings:
    optimizer: str  # FBGEMM's name
    lr: float
    eps: float
    plain: bool  # it neither decays the weights nor limits them or their gradients
    whole_rows: bool


def tables(model: nn.Module) -> dict[str, Table]:
    """By the name of the parameter."""
    modules, found = ModelTensors(CLAIMS).add(model).modules, dict[str, Table]()
    for path, module in modules.values():
        if torchrec_kind(module) == "sharded":
            readable, reasons = tables_of(module)
            for name, reason in reasons.items():
                raise CannotJoin(f"{name or path}: {reason}")
            found |= {f"{modules[id(each.holder)][0]}.weight": each for each in readable.values()}
    return found


def fused_states(name: str, table: Table) -> Pieces:
    """Under the table's name, a space, and the state's name. A row's one value is repeated for its columns."""
    if not table.shard.fused or not (box := table.shard.box).numel:
        return {}
    of_kernel, rows = table.kernel.emb_module.split_optimizer_states(), box.sizes[0]
    by_shard, found = [of_kernel[place] for place in table.places] if of_kernel else [], {}  # SGD has no state
    for number, shards in enumerate(zip(*by_shard, strict=True), start=1):
        columns = [each.view(rows, -1).expand(rows, box.sizes[1] // len(shards)) for each in shards]
        found[f"{name} momentum{number}"] = Piece(box, columns[0] if len(columns) == 1 else torch.cat(columns, 1))
    return found


def fused_settings(model: nn.Module) -> dict[str, FusedSettings]:
    """Of the tables of which this rank has a shard, as the kernel has them now."""
    found = {}
    for name, table in tables(model).items():
        if table.shard.fused and table.kernel is not None:
            kernel, box = table.kernel.emb_module, table.shard.box
            given, lr = kernel.optimizer_args, float(kernel.get_learning_rate())
            plain = not (given.weight_decay or given.gradient_clipping or given.max_norm)
            whole_rows = not box.numel or box.ranges[1] == ((0, box.shape[1]),)
            found[name] = FusedSettings(kernel.optimizer.value, lr, given.eps, plain, whole_rows)
    return found


def reduce(item: Any) -> Any:
    """What `Snapshot` pickles in place of one of TorchRec's objects, or `None`."""
    if is_instance(item, "torchrec.optim.fused.FusedOptimizer"):
        return _idle_optimizer, ([{**group, "params": []} for group in item.param_groups],)
    if torchrec_kind(item) != "sharded":
        return None
    if "forward" in vars(item):
        raise CannotJoin("a training pipeline has replaced the forward method of TorchRec's collections")
    if item.qcomm_codecs_registry:
        raise CannotJoin("TorchRec quantises the embeddings that it sends")
    if hasattr(item, "embedding_bags"):
        arguments = "EmbeddingBagCollection", item._embedding_bag_configs, {"is_weighted": item._is_weighted}
    else:
        arguments = "EmbeddingCollection", item._embedding_configs, {"need_indices": item._need_indices}
    state = dict(item.named_parameters()), {key: vars(item)[key] for key in _KEPT}
    fused = [name for name, each in item.named_parameters() if is_fused(each)]
    return _collection, (*arguments, fused), state, None, None, _fill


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
