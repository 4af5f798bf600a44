"""GradScaler: records skipped updates, and gradients that are clipped or applied while they are still scaled."""

import weakref
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig.hooks import frames
from rig.hooks.compiled import uncompiled
from rig.hooks.models import Models
from rig.hooks.optimizers import OptimizerHooks, parameters_of
from rig.hooks.recorder import Recorder, around, is_off
from rig.patching import Function, Patches
from rig.store.events import Overflowed, StillScaled

_SHARDED = "torch.distributed.fsdp.sharded_grad_scaler"
_FAR_BELOW = 16  # a clipping limit within this factor of the scale has probably been multiplied by the scale


class ScalingHooks:
    def __init__(self, recorder: Recorder, models: Models, optimizers: OptimizerHooks) -> None:
        self._recorder, self._models, self._optimizers = recorder, models, optimizers
        self._unscaled: tuple[int, Tensor] | None = None  # the id of the scaled loss, and the loss before scaling
        self._loss: Callable[[], Tensor | None] = lambda: None  # the latest that was scaled
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._scaled: dict[int, str] = {}  # by id, the parameters whose gradients hold the factor
        self._all_scaled = False  # none has been unscaled since backward
        self._reported: set[str] = set()
        self.on_unscale: list[Callable[[], None]] = []
        self.on_overflow: list[Callable[[], None]] = []

    def install(self, patches: Patches) -> None:
        self._patch(patches, GradScaler)
        patches.after_import(_SHARDED, lambda module: self._patch(patches, module.ShardedGradScaler))
        around(patches, GradScaler, "step", self._step)
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    def _patch(self, patches: Patches, scaler: type[GradScaler]) -> None:
        around(patches, scaler, "scale", self._scale)
        around(patches, scaler, "unscale_", self._unscale)

    def _scale(self, original: Function, scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(outputs, Tensor) and outputs.dim() == 0:
            self._unscaled = id(scaled), outputs.detach()
        if isinstance(scaled, Tensor) and scaled is not outputs:
            self._loss, self._scaler = weakref.ref(scaled), weakref.ref(scaler)
        return scaled

    def unscaled(self, roots: Sequence[Any]) -> Any:
        """The loss of a backward pass with one root, as it was before any scaling."""
        root = roots[0] if len(roots) == 1 else None
        latest, self._unscaled = self._unscaled, None
        return latest[1] if latest and latest[0] == id(root) else root

    def after_backward(self, roots: Sequence[Any]) -> None:
        self._scaled, fused = {}, next(iter(self._models.updated_in_backward), None)
        if any(root is self._loss() for root in roots):
            if fused is not None:
                self._journal("fused", fused, 1)
            with self._recorder.observing("scaled gradients", "gradient"):
                trainables, history = self._models.trainables(), self._models.history
                self._scaled = {id(each): name for name, each in trainables.items() if history[name].added_to}
                self._all_scaled = True

    def _unscale(self, original: Function, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._all_scaled = False
        for listener in self.on_unscale:
            listener()
        with self._recorder.observing("scaled gradients", "gradient"):
            for _, parameter in parameters_of(optimizer):
                self._scaled.pop(id(parameter), None)
        return original(scaler, optimizer, *args, **kwargs)

    def _step(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        steps, result = self._optimizers.steps, self._unscale(original, *args, **kwargs)
        if self._optimizers.steps == steps:
            self._recorder.emit(Overflowed())
            for listener in self.on_overflow:
                listener()
        return result

    def before_clipping(self, limit: Any) -> None:
        if self._scaled and self._all_scaled and isinstance(limit, Real):
            self._journal("clipped", None, max(1, float(limit) * _FAR_BELOW))

    @uncompiled
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if is_off() or not self._scaled:
            return
        scaled = (each for _, each in parameters_of(optimizer) if id(each) in self._scaled)
        if name := next((self._scaled[id(each)] for each in scaled if each.grad is not None), None):
            self._journal("applied", name, 1)

    def _journal(self, how: Literal["clipped", "applied", "fused"], name: str | None, harmless: float) -> None:
        """Once, since reading the scale waits for the GPU."""
        if how not in self._reported and (scaler := self._scaler()) is not None:
            with self._recorder.observing("scaled gradients", "gradient"):
                if (scale := scaler.get_scale()) > harmless:
                    self._reported.add(how)
                    self._recorder.emit(StillScaled(how=how, name=name, scale=scale, where=frames.caller()))
