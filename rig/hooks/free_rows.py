"""Records which rows of a table a script leaves to train, when it puts the others back after each update.

Weight decay moves every row. So those that have not moved were put back, and the rest are meant to train.
"""

from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from rig.hooks.model_tensors import TABLES, has_dense_values
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.store.events import FreeRows

_STEPS = 5


class _Rows(Struct):
    """One value for each row, as of the last update."""

    norms: Tensor
    ever: Tensor  # it has had a gradient
    always: Tensor


class FreeRowHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._tables: dict[str, _Rows] = {}

    def at_update(self, optimizer: Optimizer) -> None:
        if self._recorder.step >= _STEPS:
            self._tables.clear()
            return
        with self._recorder.observing("the rows that a script leaves to train", "step"):
            groups = (group for group in optimizer.param_groups if _moves_every_row(optimizer, group))
            decaying = {id(each) for group in groups for each in group["params"]}
            for name, module in self._models.owners() if decaying else ():
                if isinstance(module, TABLES) and name.rpartition(".")[2] == "weight":
                    weight = module._parameters.get("weight")
                    if weight is not None and id(weight) in decaying and self._models.history[name].shard is None:
                        self._read(name, weight)

    def _read(self, name: str, weight: Tensor) -> None:
        """Half precision rounds the decay away."""
        if (gradient := weight.grad) is None or not has_dense_values(gradient) or weight.dtype != torch.float32:
            return
        norms, graded = torch.linalg.vector_norm(weight, dim=1), torch.linalg.vector_norm(gradient, torch.inf, 1) != 0
        last = self._tables.get(name)
        if last is None or (last.norms.shape, last.norms.device) != (norms.shape, norms.device):
            self._tables[name] = _Rows(norms, graded, graded)
            return
        self._tables[name] = now = _Rows(norms, last.ever | graded, last.always & graded)
        meter, free = self._recorder.meter, norms != last.norms
        counts = meter.read(torch.stack([last.ever & ~free, free, free & now.always, idle := free & ~now.ever]).sum(1))
        self._recorder.emit(meter.derive(partial(_event, name, len(norms)), counts, meter.read(idle.byte().argmax())))


def _moves_every_row(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Where the decay is a fraction of each weight, a small one is rounded away in some rows and not in others."""
    decay, rate = group.get("weight_decay"), group.get("lr")
    in_proportion = isinstance(optimizer, SGD | AdamW) or group.get("decoupled_weight_decay")
    if in_proportion and isinstance(decay, float) and isinstance(rate, float):
        return decay * rate >= torch.finfo(torch.float32).eps
    return bool(decay)


def _event(name: str, rows: int, counts: list[int], first: int) -> FreeRows | None:
    put_back, free, steady, idle = counts
    return (
        FreeRows(name=name, free=free, steady=steady, idle=idle, first=first)
        if put_back and 0 < free < rows / 2
        else None
    )
