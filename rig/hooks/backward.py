"""Notes which gradients a backward pass finds left over, and which parameters it reaches."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from rig.hooks.holdings import is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.sparse.layouts import peak


class BackwardHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._running = False
        self.ungraded: list[str] = []  # trainable parameters without a gradient after the last pass

    def install(self, stack: ExitStack) -> None:
        around(stack, torch.autograd, "backward")(self._backward)

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._running:  # checkpointing and torch function modes call it again
            original(*args, **kwargs)
            return
        self._recorder.phase("backward")
        with self._recorder.observing("gradients before backward", "gradient"):
            self._find_leftovers()
        self._running = True
        try:
            original(*args, **kwargs)
        finally:
            self._running = False
        with self._recorder.observing("gradients after backward", "gradient"):
            self._find_reached()

    def _find_leftovers(self) -> None:
        """A leftover counts only if no later pass finds it cleared: a GAN's generator leaves some in the critic."""
        for held in self._models.holdings():
            if held.trainable and (history := self._models.history[held.name]).applied:
                gradient = held.tensor.grad
                history.stale = gradient is not None and is_readable(gradient) and peak(gradient) != 0
                history.applied = history.stale

    def _find_reached(self) -> None:
        self.ungraded = []
        for held in self._models.holdings():
            if held.trainable and held.tensor.grad is None:
                self.ungraded.append(held.name)
            elif held.trainable:
                self._models.history[held.name].reached = True
