"""Notices gradients that are clipped or applied while they still hold GradScaler's factor."""

import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig.hooks import frames
from rig.hooks.clipping import before_clipping
from rig.hooks.compiled import uncompiled
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around, is_off
from rig.patching import Patches
from rig.store.events import StillScaled

_FAR_BELOW = 16  # a limit that is nearer to the scale has been multiplied by it


class ScalingHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._loss: Callable[[], Tensor | None] = lambda: None  # the latest that was scaled
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._scaled: dict[int, str] = {}  # by id, the parameters whose gradients hold the factor
        self._untouched = False  # none has been unscaled since backward
        self._said: set[str] = set()

    def install(self, patches: Patches) -> None:
        around(patches, GradScaler, "scale", self._scale)
        around(patches, torch.autograd, "backward", self._backward)
        uncompiled(torch.autograd.backward)  # for all its hooks, of which this is the outermost
        for name in ("unscale_", "step"):
            around(patches, GradScaler, name, self._unscale)
        before_clipping(patches, self._clip)
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    def _scale(self, original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(scaled, Tensor) and scaled is not outputs:
            self._loss, self._scaler = weakref.ref(scaled), weakref.ref(scaler)
        return scaled

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._scaled = {}
        roots = args[0] if args else kwargs.get("tensors")
        if any(root is self._loss() for root in (roots if isinstance(roots, list | tuple) else [roots])):
            with self._recorder.observing("scaled gradients", "gradient"):
                trainables, history = self._models.trainables(), self._models.history
                self._scaled = {id(each): name for name, each in trainables.items() if history[name].added_to}
                self._untouched = True

    def _unscale(
        self, original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._untouched = False
        with self._recorder.observing("scaled gradients", "gradient"):
            for parameter in _parameters(optimizer):
                self._scaled.pop(id(parameter), None)
        return original(scaler, optimizer, *args, **kwargs)

    def _clip(self, limit: Any) -> None:
        if self._scaled and self._untouched and isinstance(limit, Real):
            self._journal("clipped", None, max(1, float(limit) * _FAR_BELOW))

    @uncompiled
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if is_off() or not self._scaled:
            return
        scaled = (each for each in _parameters(optimizer) if id(each) in self._scaled)
        if name := next((self._scaled[id(each)] for each in scaled if each.grad is not None), None):
            self._journal("applied", name, 1)

    def _journal(self, how: Literal["clipped", "applied"], name: str | None, harmless: float) -> None:
        """Once, since reading the scale waits for the GPU."""
        if how not in self._said and (scaler := self._scaler()) is not None:
            with self._recorder.observing("scaled gradients", "gradient"):
                if (scale := scaler.get_scale()) > harmless:
                    self._said.add(how)
                    self._recorder.emit(StillScaled(how=how, name=name, scale=scale, where=frames.caller()))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
