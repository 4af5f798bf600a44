"""Foreach and fused optimizers and gradient clipping sort tensors by device in C++, where all are on the CPU."""

from collections.abc import Callable
from typing import Any

import torch

from rig.patching import Patches
from rig.virtual.tags import device_of


def _group_by_device(original: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    groups: dict[Any, Any] = {}
    for (_, dtype), (members, indices) in original(lists, True).items():
        for position, index in enumerate(indices):
            key = torch.device(device_of(members[0][position])), dtype
            grouped, grouped_indices = groups.setdefault(key, ([[] for _ in members], []))
            for into, tensors in zip(grouped, members, strict=True):
                into += tensors[position : position + 1]  # a list that the optimizer does not use is empty
            if with_indices:
                grouped_indices.append(index)
    return groups


def install(patches: Patches) -> None:
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
