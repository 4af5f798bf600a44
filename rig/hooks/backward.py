"""Notes which gradients a backward pass finds left over, and which parameters it reaches."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from rig.hooks.caught import CaughtHooks
from rig.hooks.clock import Clock
from rig.hooks.inputs import InputHooks
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.hooks.reductions import ReductionHooks
from rig.patching import Patches
from rig.store.events import Loss


class BackwardHooks:
    def __init__(
        self, recorder: Recorder, models: Models, clock: Clock, inputs: InputHooks, reductions: ReductionHooks
    ) -> None:
        self._recorder, self._models, self._clock = recorder, models, clock
        self._inputs, self._reductions = inputs, reductions
        self.caught = CaughtHooks(recorder)
        self._running = False
        self._last_gradient: tuple[str, int, int] | None = None  # name, id and version, as the last pass left one
        self._unscaled: tuple[int, torch.Tensor] | None = None  # under the id of the loss that GradScaler made of it
        self.ungraded: list[str] = []  # trainable parameters without a gradient after the last pass

    def install(self, patches: Patches) -> None:
        around(patches, torch.autograd, "backward", self._backward)
        around(patches, torch.amp.GradScaler, "scale", self._scale)

    def _scale(self, original: Callable[..., Any], scaler: object, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(outputs, torch.Tensor) and outputs.dim() == 0:
            self._unscaled = id(scaled), outputs.detach()
        return scaled

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._running:  # checkpointing and torch function modes call it again
            original(*args, **kwargs)
            return
        self._clock.before_backward()
        self._inputs.before_backward()
        self._recorder.phase("backward")
        before: dict[str, tuple[torch.Tensor, int]] = {}
        with self._recorder.observing("gradients before backward", "gradient", "reduction"):
            trainables = self._models.trainables()
            before = self._find_leftovers(trainables)
            self._reductions.before_backward(trainables)
            self._journal_loss(args[0] if args else kwargs.get("tensors"), self._accumulates(trainables))
        self._running = True
        try:
            original(*args, **kwargs)
        except Exception as error:
            self.caught.raised(error)
            raise
        finally:
            self._running = False
            self._reductions.detach()
        with self._recorder.observing("gradients after backward", "gradient", "reduction"):
            trainables = self._models.trainables()
            self._find_reached(trainables, before)
            self._reductions.after_backward(trainables)
        self._recorder.heartbeat("the code after backward")

    def _accumulates(self, trainables: dict[str, torch.Tensor]) -> bool:
        """Whether the last pass's gradients are still there, neither applied nor cleared."""
        if self._last_gradient is None or (name := self._last_gradient[0]) not in trainables:
            return False
        gradient = trainables[name].grad
        unchanged = gradient is not None and (name, id(gradient), gradient._version) == self._last_gradient
        return unchanged and self._models.history[name].added_to

    def _journal_loss(self, root: object, accumulated: bool) -> None:
        """The rig's own loop is handed the loss. A script's is what it calls backward on."""
        root = root[0] if isinstance(root, tuple | list) and len(root) == 1 else root
        unscaled, self._unscaled = self._unscaled, None
        root = unscaled[1] if unscaled and unscaled[0] == id(root) else root
        wanted = self._clock.running and self._recorder.sampled
        if wanted and isinstance(root, torch.Tensor) and is_readable(root) and root.numel() == 1:
            self._recorder.emit(Loss(value=self._recorder.meter.number(root.reshape(())), accumulated=accumulated))

    def _find_leftovers(self, trainables: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, int]]:
        """The gradients that were applied and are still there, with their versions.

        One counts only if no later pass finds it cleared: a GAN's generator leaves some in the critic.
        """
        meter, found = self._recorder.meter, {}
        for name, parameter in trainables.items():
            if not (history := self._models.history[name]).applied:
                continue
            if (gradient := parameter.grad) is None or not is_readable(gradient) or not self._recorder.sampled:
                history.applied, history.leftovers = False, []
            else:
                found[name] = (gradient, gradient._version)
                nonzero = meter.derive(operator.ne, meter.peak(gradient), 0)
                history.leftovers = [meter.derive(all, [*history.leftovers, nonzero])]
        return found

    def _find_reached(self, trainables: dict[str, torch.Tensor], before: dict[str, tuple[torch.Tensor, int]]) -> None:
        self.ungraded = []
        for name, parameter in trainables.items():
            if (gradient := parameter.grad) is None:
                self.ungraded.append(name)
            elif name not in before or before[name][0] is not gradient or before[name][1] != gradient._version:
                history = self._models.history[name]
                history.reached = history.added_to = True
                self._last_gradient = name, id(gradient), gradient._version
