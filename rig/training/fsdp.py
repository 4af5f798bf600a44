"""The strategy `fsdp`: shards a model in place with `fully_shard`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rig.errors import UsageError
from rig.hooks.model_tensors import TABLES
from rig.patterns import matches_any
from rig.sparse.layouts import is_sparse

OPTIONS = frozenset(
    {"units", "mesh", "reshard_after_forward", "shard_placement_fn", "mp_policy", "offload_policy", "ignored_params"}
)


def validate(model: nn.Module, rank_local: Sequence[str], options: dict[str, Any]) -> None:
    ignored = set(map(id, _ignored(model, rank_local, options)))
    sparse_tables = {id(each.weight) for each in model.modules() if isinstance(each, TABLES) and each.sparse}
    for name, parameter in model.named_parameters():
        if id(parameter) in ignored:
            continue
        if id(parameter) in sparse_tables and parameter.requires_grad:
            problem = "has sparse gradients, which FSDP cannot reduce. Build its table with sparse=False"
        elif is_sparse(parameter):
            problem = "is a sparse tensor, which FSDP cannot shard. Make its values the parameter"
        elif not nn.parameter.is_lazy(parameter) and not parameter.dim():
            problem = "is a scalar, which FSDP cannot shard. Give it the shape (1,)"
        else:
            continue
        raise UsageError(f"strategy=fsdp: {name} {problem}, or use strategy=ddp.")
    inside = set(map(id, model.modules()))
    for unit in options.get("units", ()):
        if id(unit) not in inside:
            given = f"a {type(unit).__name__} that is outside it" if isinstance(unit, nn.Module) else repr(unit)
            raise UsageError(f"wrap: `units` takes modules of the model, as in units=model.blocks, not {given}.")


def shard(model: nn.Module, device: torch.device, rank_local: Sequence[str], options: dict[str, Any]) -> nn.Module:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    options = options | {"ignored_params": _ignored(model, rank_local, options)}
    units = {id(model), *map(id, options.pop("units", ()))}
    if options.get("mesh") is None:  # torch's default is on an accelerator whenever there is one
        options["mesh"] = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), device.type)
    for module in reversed(list(model.modules())):  # a unit takes the parameters that no unit inside it has taken
        if id(module) in units and not isinstance(module, FSDPModule):
            fully_shard(module, **options)
    return model


def _ignored(model: nn.Module, rank_local: Sequence[str], options: dict[str, Any]) -> set[nn.Parameter]:
    local = (parameter for name, parameter in model.named_parameters() if matches_any(name, rank_local))
    return {*(options.get("ignored_params") or ()), *local}
