"""Flattens an assertion's argument into tensors and plain values, with the names that a user would use."""

from collections.abc import ItemsView, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, is_dataclass
from enum import Enum
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.containers import field_values
from rig.errors import UsageError
from rig.hooks.model_tensors import ModelTensors, is_readable, keeps_statistics

Role = Literal["other", "parameter", "buffer", "statistic", "attribute", "state", "setting"]

_PLAIN = (str, bytes, Set, Enum, torch.dtype, torch.device, torch.layout, type(None))


@dataclass(frozen=True)
class Leaf:
    value: Any  # a tensor, a number, or something that `==` compares
    role: Role = "other"


def leaves(value: object) -> dict[str, Leaf]:
    found: dict[str, Leaf] = {}
    for name, leaf in _Walk().visit(value, ""):
        while name in found:
            name += "'"
        found[name] = leaf
    return found


def readable(name: str, tensor: Tensor) -> Tensor:
    if not is_readable(tensor):
        raise UsageError(
            f"{name or 'The tensor'} has no plain data to compare: it is lazy, meta, nested or a subclass."
        )
    return tensor


class _Walk:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # an optimizer that comes after its model reuses the model's names

    def visit(self, value: Any, name: str, role: Role = "other") -> Iterator[tuple[str, Leaf]]:
        if isinstance(value, ItemsView):  # a set, but one whose `==` fails on tensors
            yield from self.visit(dict(value), name, role)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            yield name, Leaf(torch.from_numpy(np.array(value, order="C")), role)
        elif isinstance(value, (Tensor, int, float, complex, *_PLAIN)):
            yield name, Leaf(value, role)
        elif isinstance(value, nn.Module):
            yield from self._module(value, name)
        elif isinstance(value, Optimizer):
            yield from self._optimizer(value, name)
        elif isinstance(value, Mapping | Sequence | Iterator | ValuesView):
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            if not items and name:
                yield name, Leaf("empty", role)
            for key, item in items:
                yield from self.visit(item, _dotted(name, key) if isinstance(key, str) else f"{name}[{key!r}]", role)
        elif is_dataclass(value) and not isinstance(value, type):
            yield from self.visit(field_values(value), name, role)
        elif hasattr(value, "state_dict"):  # a scheduler or a scaler
            yield from self.visit(value.state_dict(), name, "setting")
        elif role != "setting":  # a setting may be a function, which cannot be compared across processes
            raise UsageError(
                f"{name or 'The value'} is a {type(value).__name__}. The assertions take tensors, arrays, numbers, "
                "strings, modules, optimizers and schedulers, also in lists, dicts and dataclasses."
            )

    def _module(self, module: nn.Module, name: str) -> Iterator[tuple[str, Leaf]]:
        for named in ModelTensors().add(module, _dotted(name, "")):
            self._names[id(named.tensor)] = named.name
            is_statistic = named.role == "buffer" and keeps_statistics(named.module, named.name)
            yield named.name, Leaf(named.tensor, "statistic" if is_statistic else named.role)

    def _optimizer(self, optimizer: Optimizer, name: str) -> Iterator[tuple[str, Leaf]]:
        for number, group in enumerate(optimizer.param_groups):
            group_name = _dotted(name, f"param_groups[{number}]")
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            yield from self.visit(settings, group_name, "setting")
            for index, parameter in enumerate(group["params"]):
                if (label := self._names.get(id(parameter))) is None:
                    own = group.get("param_names")
                    label = _dotted(name, own[index]) if own else f"{group_name}.params[{index}]"
                    yield label, Leaf(parameter, "parameter")
                for key, state in optimizer.state.get(parameter, {}).items():
                    on_device = group.get("capturable") or group.get("fused")
                    counter = isinstance(state, Tensor) and state.dim() == 0 and not on_device
                    counter = counter and (parameter.dim() > 0 or key == "step")  # torch keeps these on the CPU
                    yield from self.visit(state, f"{label}.{key}", "setting" if counter else "state")


def _dotted(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
