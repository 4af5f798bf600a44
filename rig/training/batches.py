"""Moves the tensors in a batch of any structure."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def moved(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """A copy of the structure, with its tensors on `device` and its floating ones cast to `dtype`."""
    seen: dict[int, Any] = {}

    def move(item: Any) -> Any:
        if id(item) in seen:
            return seen[id(item)][1]
        seen[id(item)] = (item, item)  # ends a cycle, and keeps the id taken
        seen[id(item)] = (item, rebuilt := rebuild(item))
        return rebuilt

    def rebuild(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.to(device, dtype) if dtype is not None and item.is_floating_point() else item.to(device)
        if isinstance(item, nn.utils.rnn.PackedSequence):  # its batch sizes must stay on the CPU
            return type(item)(move(item.data), item.batch_sizes, *map(move, item[2:]))
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(move, item))
        if isinstance(item, tuple | list):
            return type(item)([move(each) for each in item])
        if isinstance(item, Mapping):
            clone = copy.copy(item) if isinstance(item, MutableMapping) else {}
            clone.update({key: move(each) for key, each in item.items()})
            return clone
        if isinstance(item, type | ModuleType | nn.Module):
            return item
        if callable(getattr(item, "apply", None)) and callable(getattr(item, "to", None)):  # as PyG's graphs
            return copy.copy(item).apply(move)
        if callable(getattr(item, "to", None)):
            return item.to(device)
        return rebuild_object(item)

    def rebuild_object(item: Any) -> Any:
        names = [each.name for each in fields(item)] if is_dataclass(item) else list(getattr(item, "__dict__", ()))
        changed = {name: new for name in names if (new := move(old := getattr(item, name))) is not old}
        if not changed or (callable(item) and not is_dataclass(item)):
            return item
        clone = copy.copy(item)
        for name, new in changed.items():
            object.__setattr__(clone, name, new)
        return clone

    return move(value)
