"""Counts the steps of a loop that does not report them."""

import weakref

from torch.optim import Optimizer

from rig.hooks.recorder import Recorder


class Clock:
    """A step ends when its optimizers have all stepped, or one of them steps again on new gradients.

    Once there is DDP, only the optimizers of its parameters count: another may run on one rank alone.
    """

    def __init__(self, recorder: Recorder, running: bool) -> None:
        self.running = running
        self._recorder = recorder
        self._awaited: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._backward_since = False
        self._due = False

    def restart(self) -> None:
        self._stepped, self._backward_since, self._due = weakref.WeakSet(), False, False

    def expect(self, optimizer: Optimizer) -> None:
        self._awaited.add(optimizer)

    def training_continues(self) -> None:
        """At a forward pass that records gradients."""
        if self._due:
            self.advance()

    def before_backward(self) -> None:
        self.training_continues()
        self._backward_since = True

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped and self._backward_since:
            self.advance()

    def after_update(self, optimizer: Optimizer, counted: list[Optimizer]) -> None:
        if self.running and optimizer in counted:
            self._stepped.add(optimizer)
            self._backward_since = False
            self._due = all(each in self._stepped for each in self._awaited if each in counted)

    def advance(self) -> None:
        """Begin the next step, unless this one has made no update."""
        if self._due or self._stepped:
            self._awaited, self._stepped, self._due = self._stepped, weakref.WeakSet(), False
            self._recorder.begin_step(self._recorder.step + 1)
