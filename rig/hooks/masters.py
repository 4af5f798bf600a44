"""Compares master weights with the model's own, at the first update and after each load."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rig.hooks import frames
from rig.hooks.model_tensors import has_dense_values
from rig.hooks.models import Models
from rig.hooks.optimizers import parameters_of
from rig.hooks.readings import spread
from rig.hooks.recorder import Recorder
from rig.store.events import StaleMaster

_PROBE, _MOST_PAIRS = 64, 256
_ROUNDING = 2**-6  # of the weights' norm: several times that of bf16


class MasterHooks:
    """An optimizer holds masters if none of its tensors is in a model, and their shapes are the trained ones'."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models, self._due = recorder, models, True

    def before_load(self, *_: Any) -> None:
        self._due = True

    def at_update(self, optimizer: Optimizer) -> None:
        if not self._due:
            return
        self._due = False
        with self._recorder.observing("master weights", "step"):
            history, meter = self._models.history, self._recorder.meter
            reached = {name: each for name, each in self._models.trainables().items() if history[name].reached}
            masters = [each for _, each in parameters_of(optimizer)]
            if {*map(id, masters)} & {*map(id, self._models.parameters().values())}:
                return
            weights = {name: history[name].local(each) for name, each in reached.items()}
            if not all(map(has_dense_values, [*masters, *weights.values()])):
                return
            if sorted(each.shape for each in masters) == sorted(each.shape for each in weights.values()):
                for name, own in list(weights.items())[:_MOST_PAIRS]:
                    close = _is_near(own, [each for each in masters if each.shape == own.shape])
                    event = partial(_event, StaleMaster(name=name, where=frames.caller()))
                    self._recorder.emit(meter.derive(event, meter.read(close)))


def _is_near(own: Tensor, masters: list[Tensor]) -> Tensor:
    """To any of them, since the optimizer may order them otherwise. They may be kept on the CPU."""
    theirs = torch.stack([spread(each, _PROBE).to(own.device, torch.float32, non_blocking=True) for each in masters])
    ours = spread(own, _PROBE).float()
    near: Tensor = ~((theirs - ours).norm(dim=1) > _ROUNDING * ours.norm() + 1e-6)
    return near.any()


def _event(event: StaleMaster, close: bool) -> StaleMaster | None:
    return None if close else event
