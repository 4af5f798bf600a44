"""Takes apart what an assertion is given, into tensors and plain values under the names that a user would use."""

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

Role = Literal["value", "parameter", "statistic", "attribute", "state", "setting"]

_PLAIN = (str, bytes, Set, Enum, torch.dtype, torch.device, torch.layout, type(None))


@dataclass(frozen=True)
class Leaf:
    value: Any  # a tensor, a number, or something that `==` compares
    role: Role = "value"


def leaves(value: object) -> dict[str, Leaf]:
    found: dict[str, Leaf] = {}
    for name, leaf in _Walk().through(value, ""):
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
        self._names: dict[int, str] = {}  # an optimizer that follows its model borrows the model's names

    def through(self, value: Any, name: str, role: Role = "value") -> Iterator[tuple[str, Leaf]]:
        if isinstance(value, ItemsView):  # a set, but one whose `==` fails on tensors
            yield from self.through(dict(value), name, role)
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
                yield from self.through(item, _below(name, key) if isinstance(key, str) else f"{name}[{key!r}]", role)
        elif is_dataclass(value) and not isinstance(value, type):
            yield from self.through(field_values(value), name, role)
        elif hasattr(value, "state_dict"):  # a scheduler or a scaler
            yield from self.through(value.state_dict(), name, "setting")
        elif role != "setting":  # a setting may be a function, which says nothing in another process
            raise UsageError(
                f"{name or 'The value'} is a {type(value).__name__}. The assertions take tensors, arrays, numbers, "
                "strings, modules, optimizers and schedulers, also in lists, dicts and dataclasses."
            )

    def _module(self, module: nn.Module, name: str) -> Iterator[tuple[str, Leaf]]:
        for held in ModelTensors().add(module, _below(name, "")):
            self._names[id(held.tensor)] = held.name
            role: Role = (
                "parameter" if held.role == "parameter" else "attribute" if held.role == "attribute" else "value"
            )
            if held.role == "buffer" and keeps_statistics(held.module, held.name):
                role = "statistic"
            yield held.name, Leaf(held.tensor, role)

    def _optimizer(self, optimizer: Optimizer, name: str) -> Iterator[tuple[str, Leaf]]:
        for number, group in enumerate(optimizer.param_groups):
            home = _below(name, f"param_groups[{number}]")
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            yield from self.through(settings, home, "setting")
            for index, parameter in enumerate(group["params"]):
                if (label := self._names.get(id(parameter))) is None:
                    own = group.get("param_names")
                    label = _below(name, own[index]) if own else f"{home}.params[{index}]"
                    yield label, Leaf(parameter, "parameter")
                for key, state in optimizer.state.get(parameter, {}).items():
                    on_device = group.get("capturable") or group.get("fused")
                    counter = isinstance(state, Tensor) and state.dim() == 0 and not on_device
                    counter = counter and (parameter.dim() > 0 or key == "step")  # torch keeps these on the CPU
                    yield from self.through(state, f"{label}.{key}", "setting" if counter else "state")


def _below(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
