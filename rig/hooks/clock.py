"""Counts the steps of a loop that does not report them."""

import threading
import weakref
from collections.abc import Container
from typing import Protocol

from torch.optim import Optimizer

from rig.hooks.recorder import Recorder


class Limit(Protocol):
    """It may end the training at any of these calls. `steps` is the number that this rank has completed."""

    def before_training(self, steps: int) -> None: ...

    def before_synchronising(self, steps: int) -> None: ...

    def after_synchronising(self, steps: int) -> None: ...


class Clock:
    """A step ends when its optimizers have all stepped, or one of them steps again on new gradients.

    Once there is DDP, only the optimizers of its parameters count: another may run on one rank alone.
    """

    def __init__(self, recorder: Recorder, running: bool, limit: Limit | None = None) -> None:
        self.running = running
        self._recorder, self._limit = recorder, limit
        self._updating_thread: threading.Thread | None = None
        self._awaited: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have yet to step
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._backward_since = False
        self._due = False

    def restart(self) -> None:
        self._awaited |= self._stepped
        self._stepped, self._backward_since, self._due = weakref.WeakSet(), False, False

    def expect(self, optimizer: Optimizer) -> None:
        if optimizer not in self._stepped:
            self._awaited.add(optimizer)

    def forget(self, optimizer: Optimizer) -> None:
        self._awaited.discard(optimizer)

    def after_fused_update(self) -> None:
        """A backward pass has updated tables. If the model has no other optimizer, that is the step."""
        if self.running and not self._awaited and not self._stepped:
            self._due = True

    def after_manual_update(self) -> None:
        """It is the step, unless it only completes an optimizer's, as the copy from master weights does."""
        self._due = self._due or not self._stepped

    def training_continues(self) -> None:
        """At a forward pass that records gradients."""
        if self._limit is not None:
            self._before_training(self._recorder.step + self._due)
        if self._due:
            self.advance()

    def before_backward(self) -> None:
        self.training_continues()
        self._backward_since = True

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped and self._backward_since:
            self._before_training(self._recorder.step + 1)
            self.advance()

    def after_update(self, optimizer: Optimizer, counted: Container[Optimizer]) -> None:
        if self.running and optimizer in counted:
            self._stepped.add(optimizer)
            self._awaited.discard(optimizer)
            self._backward_since, self._updating_thread = False, threading.current_thread()
            self._due = not self._awaited or not any(each in counted for each in self._awaited)

    def after_reading(self) -> None:
        """An update has been read."""
        if self._due:
            self._recorder.send()

    def before_synchronising(self) -> None:
        """All ranks are about to meet, at the end of Join or in DDP's constructor. Their step counts may differ."""
        if self._limit is not None:
            self._limit.before_synchronising(self._recorder.step + self._has_updated())

    def after_synchronising(self) -> None:
        if self._limit is not None:
            self._limit.after_synchronising(self._recorder.step + self._has_updated())

    def advance(self) -> None:
        """Begin the next step, unless this one has made no update."""
        if self._has_updated():
            self._awaited, self._stepped, self._due = self._stepped, weakref.WeakSet(), False
            self._recorder.begin_step(self._recorder.step + 1)

    def _has_updated(self) -> bool:
        """In this step. An optimizer that has been freed since is missing from `_stepped`."""
        return self._due or bool(self._stepped)

    def _before_training(self, steps: int) -> None:
        """Another thread may call modules to prepare the data, and to pause it would not pause the training."""
        if self._limit is not None and threading.current_thread() in (threading.main_thread(), self._updating_thread):
            self._limit.before_training(steps)
