"""Follows the gradients of each backward pass to an update, and records those that were cleared before any."""

from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from rig.hooks import frames
from rig.hooks.meter import Read, is_only_rank
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.readings import spread
from rig.hooks.recorder import Recorder
from rig.store.events import Dropped

_WHAT = "gradients that are cleared"
_PROBE = 64  # values of each parameter
_MOST_EVENTS = 256


class _Pass(Struct):
    """The latest backward pass, as long as no update has followed it."""

    name: str  # of one parameter that it reached
    gradient: tuple[int, int]  # that one's id and version
    where: str | None
    weights: str | None  # a fingerprint, once the script has dropped a pass
    for_inputs: bool
    clipped: bool = False


class DroppedHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._last: _Pass | None = None
        self._dropped: list[Dropped | None] = []  # since the last update
        self._events = 0
        self._weights: str | None = None
        self._edited = False

    def before_backward(self, trainables: dict[str, Tensor]) -> None:
        last, meter = self._last, self._recorder.meter
        if last is None or last.name not in trainables or self._events >= _MOST_EVENTS:
            self._weights = self._probe(trainables) if 0 < self._events < _MOST_EVENTS else None
            return
        gradient = trainables[last.name].grad
        kept = gradient is not None and _stamp(gradient) == last.gradient
        self._weights = None if kept and not self._events else self._probe(trainables)
        if kept or (gradient is not None and not is_readable(gradient)):
            return
        moved = None if last.weights is None else meter.derive(str.__ne__, last.weights, self._weights)
        event = Dropped(name=last.name, where=last.where, next=frames.caller(), moved=moved)
        event.read = last.clipped or last.for_inputs
        others = [each.grad for each in trainables.values() if each.grad is not None and is_readable(each.grad)]
        peaks = meter.measure(Read("peak", [each]) for each in others)
        self._events += 1
        self._dropped.append(meter.derive(_if_all_zero, event, peaks))

    def after_backward(self, trainables: dict[str, Tensor], name: str | None, for_inputs: bool) -> None:
        """`name` is a parameter that the pass reached. `for_inputs`: the model's inputs got gradients too."""
        gradient = trainables[name].grad if name in trainables and not self._models.history[name].shard else None
        self._last, self._edited = None, False
        if name is not None and gradient is not None:
            self._last = _Pass(name, _stamp(gradient), frames.caller(), self._weights, for_inputs)

    def before_rescaling(self) -> None:
        """torch is about to clip or unscale the gradients, which is no edit of the script's."""
        if self._last is not None and not self._last.clipped:
            with self._recorder.observing(_WHAT, "gradient"):
                self._edited, self._last.clipped = self._is_edited(), True

    def at_update(self, *_: Any) -> None:
        if self._dropped:
            with self._recorder.observing(_WHAT, "gradient"):
                edited = self._edited if self._last and self._last.clipped else self._is_edited()
                for event in self._dropped:
                    self._recorder.emit(self._recorder.meter.derive(_with_edit, event, edited))
        self._last, self._dropped = None, []

    def at_overflow(self) -> None:
        self._last, self._dropped = None, []

    def _is_edited(self) -> bool:
        """Whether the script may have put the cleared gradients back. A reduction by hand has its own check."""
        if (
            not self._dropped
            or (last := self._last) is None
            or (parameter := self._models.parameter(last.name)) is None
        ):
            return False
        by_hand = not is_only_rank() and not self._models.history[last.name].synced
        return parameter.grad is None or (_stamp(parameter.grad) != last.gradient and not by_hand)

    def _probe(self, trainables: dict[str, Tensor]) -> str:
        plain = (each for each in trainables.values() if is_readable(each) and each.layout is torch.strided)
        return self._recorder.meter.fingerprint(*(spread(each, _PROBE) for each in plain))


def _stamp(gradient: Tensor) -> tuple[int, int]:
    return id(gradient), gradient._version


def _if_all_zero(event: Dropped, peaks: list[float | None]) -> Dropped | None:
    return event if all(each == 0 for each in peaks) else None


def _with_edit(event: Dropped | None, edited: bool) -> Dropped | None:
    if event is not None:
        event.read |= edited
    return event
