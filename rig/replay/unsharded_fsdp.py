"""Turns the modules that `fully_shard` has changed back into plain ones, in a reference's copy."""

from functools import cache
from typing import Any

import torch
from torch import nn

from rig.containers import is_instance
from rig.hooks.adapters import fsdp2
from rig.replay.pieces import CannotJoin

_PACKAGE = "torch.distributed.fsdp"


def is_unit(item: object) -> bool:
    return is_instance(item, f"{_PACKAGE}.FSDPModule")


def is_internal(item: object) -> bool:
    return is_instance(item, f"{_PACKAGE}._fully_shard._fsdp_state.FSDPState")


def sharded_parameters(model: nn.Module, ranks: int) -> dict[int, nn.Parameter]:
    """By the id of each gathered parameter, which a module holds from a forward pass until its backward pass."""
    found = {}
    for member in _members(model):
        if member.is_dtensor or member.mesh_info.mesh.size() != ranks:
            raise CannotJoin("FSDP's mesh leaves out some ranks, as it does under tensor parallelism")
        if (gathered := getattr(member, "_unsharded_param", None)) is not None:
            found[id(gathered)] = member.sharded_param
    return found


def holds_gradients(model: nn.Module) -> bool:
    """Whether a backward pass has left gradients that are not reduced yet."""
    groups = (group for module in model.modules() for group in fsdp2.groups_of(module))
    return any(fsdp2.holds_unreduced(group, member) for group in groups for member in group.fsdp_params)


def mixed_precision(model: nn.Module) -> torch.dtype | None:
    """A dtype other than the weights', in which FSDP computes or reduces."""
    for member in _members(model):
        policy, own = member.mp_policy, member.sharded_param.dtype
        for dtype in (policy.param_dtype, policy.reduce_dtype, policy.output_dtype):
            if dtype not in (None, own) and own.is_floating_point:
                return dtype  # type: ignore[no-any-return]
    return None


def plain_class(module: nn.Module) -> type:
    kind: type = type(module)
    return _with_idle_methods(kind) if is_unit(module) else kind


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Without FSDP's state and hooks."""
    state = {key: value for key, value in vars(module).items() if not (is_unit(module) and "composable_api" in key)}
    for key, hooks in state.items():
        if key.endswith("_hooks") and isinstance(hooks, dict) and any(map(_is_own_hook, hooks.values())):
            state[key] = type(hooks)({handle: hook for handle, hook in hooks.items() if not _is_own_hook(hook)})
    return state


def _members(model: nn.Module) -> list[Any]:
    return [each for module in model.modules() for group in fsdp2.groups_of(module) for each in group.fsdp_params]


def _is_own_hook(hook: object) -> bool:
    return (getattr(getattr(hook, "hook", hook), "__module__", None) or "").startswith(_PACKAGE)


@cache
def _with_idle_methods(kind: type) -> type:
    """A step may call `set_requires_gradient_sync` and the like."""
    added, original = kind.__bases__
    methods = {name: lambda *args, **kwargs: None for name in dir(added) if not name.startswith("_")}
    return type(original.__name__, (original,), methods)
