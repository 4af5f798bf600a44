"""Moves the tensors in a batch of any structure."""

import copy
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rig.containers import map_members


def moved(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """A copy of the structure, with its tensors on `device` and its floating ones cast to `dtype`."""
    seen: dict[int, Any] = {}

    def move(item: Any) -> Any:
        if id(item) not in seen:
            seen[id(item)] = (item, item)  # ends a cycle, and stops Python from reusing the id
            seen[id(item)] = (item, rebuild(item))
        return seen[id(item)][1]

    def rebuild(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.to(device, dtype) if dtype is not None and item.is_floating_point() else item.to(device)
        if isinstance(item, nn.utils.rnn.PackedSequence):  # its batch sizes must stay on the CPU
            return type(item)(move(item.data), item.batch_sizes, *map(move, item[2:]))
        if isinstance(item, type | ModuleType | nn.Module):
            return item
        if isinstance(item, tuple | list | Mapping) or not callable(getattr(item, "to", None)):
            return map_members(item, move)
        # PyG's graphs have `apply`, which can cast too.
        return copy.copy(item).apply(move) if callable(getattr(item, "apply", None)) else item.to(device)

    return move(value)
