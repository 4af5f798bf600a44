"""Finds entries whose gradient the script sets to zero, and records whether their weights move all the same."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec import Struct
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from rig.hooks import frames
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.readings import spread
from rig.hooks.recorder import Recorder
from rig.store.events import Masked

_WHAT = "masked gradients"
_UPDATES = 5  # that are followed: the first ones, and those after a hook has been added to a parameter
_ENTRIES = 1 << 14  # of each parameter
_STATEFUL = ("weight_decay", "momentum", "betas")


class _Mask(Struct):
    left: int = _UPDATES
    hooks: int = 0
    reached: Tensor | None = None  # the entries that backward gave a gradient since the last update
    masked: Tensor | None = None  # those of them that the optimizer got as zero, at any update
    resting: Tensor | None = None  # the masked ones whose gradient was zero at the last update
    weights: Tensor | None = None  # before the last update


class MaskHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._masks: dict[str, _Mask] = {}
        self._held: set[int] | None = None  # the ids of the parameters in optimizers
        self._any_reached = False  # as of the latest backward pass
        self._names: dict[int, str] = {}  # by id, the parameters that are still followed
        self._handles: list[RemovableHandle] = []

    def before_backward(self, trainables: dict[str, Tensor], held: Callable[[], set[int]]) -> None:
        """The hook comes before the script's own, which may mask the gradient."""
        self._names, self._held = {}, None
        for name, parameter in trainables.items():
            hooks = parameter._backward_hooks
            if (mask := self._masks.get(name)) is None or len(hooks or ()) > mask.hooks:
                self._masks[name] = mask = _Mask(hooks=len(hooks or ()))
            if not mask.left:
                continue
            self._names[id(parameter)], self._held = name, held() if self._held is None else self._held
            if not self._models.history[name].added_to or parameter.grad is None:
                mask.reached = None
            elif mask.reached is not None and _is_dense(parameter.grad):  # the script may have cleared the last pass
                with self._recorder.observing(_WHAT, "step"):
                    mask.reached &= spread(parameter.grad, _ENTRIES).ne(0).any()
            if hooks and self._follows(name, parameter):
                self._handles.append(parameter.register_hook(partial(self._reach, mask)))
                for key in list(hooks)[:-1]:  # torch calls them in the order of the underlying dict
                    hooks[key] = hooks.pop(key)
        self._any_reached = any(self._masks[name].reached is not None for name in self._names.values())

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def after_backward(self, trainables: dict[str, Tensor]) -> None:
        for name, parameter in trainables.items() if self._names else ():
            if parameter.grad is not None and self._follows(name, parameter):
                if not self._masks[name].hooks:  # it has the sum of all passes, in which terms may cancel
                    self._masks[name].reached = None
                self._reach(self._masks[name], parameter.grad)

    def at_update(self, optimizer: Optimizer) -> None:
        if not self._any_reached:
            return
        with self._recorder.observing(_WHAT, "step"):
            names = self._names
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if (mask := self._masks.get(name := names.get(id(parameter), ""))) is not None and mask.left:
                        # Nothing else moves an entry without a gradient. To clear all of a gradient is no mask.
                        if any(group.get(key) for key in _STATEFUL) and not self._models.history[name].zeroed:
                            self._compare(name, parameter, mask)
                        mask.left, mask.reached = mask.left - 1, None
                        if not mask.left:
                            self._masks[name] = _Mask(0, mask.hooks)

    def _follows(self, name: str, parameter: Tensor) -> bool:
        if name not in self._masks or not self._masks[name].left or self._models.history[name].shard is not None:
            return False
        plain = is_readable(parameter) and parameter.layout is torch.strided and parameter.numel() > 1
        return plain and id(parameter) in (self._held or ())

    def _reach(self, mask: _Mask, gradient: Tensor | None) -> None:
        with self._recorder.observing(_WHAT, "step"):
            if gradient is not None and _is_dense(gradient):
                reached = spread(gradient, _ENTRIES) != 0
                self._any_reached = True
                mask.reached = reached if mask.reached is None else mask.reached | reached

    def _compare(self, name: str, parameter: Tensor, mask: _Mask) -> None:
        """The weights are read at the next update, since the script may put them back after `step()`."""
        if mask.reached is None or parameter.grad is None or not _is_dense(parameter.grad):
            return
        zero, weights = spread(parameter.grad, _ENTRIES) == 0, spread(parameter, _ENTRIES).clone()
        if zero.shape != mask.reached.shape or (mask.masked is not None and not _fit(zero, mask.masked)):
            return
        if mask.masked is not None and mask.resting is not None and mask.weights is not None:
            moved, released = mask.resting & (weights != mask.weights), mask.masked & ~zero
            counts = self._recorder.meter.read(torch.stack([mask.resting, moved, released]).sum(1))
            self._recorder.emit(self._recorder.meter.derive(partial(_event, name, frames.caller()), counts))
        mask.masked = mask.reached & zero if mask.masked is None else mask.masked | (mask.reached & zero)
        mask.resting, mask.weights = mask.masked & zero, weights


def _is_dense(gradient: Tensor) -> bool:
    return is_readable(gradient) and gradient.layout is torch.strided


def _fit(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.device == other.device


def _event(name: str, where: str | None, counts: list[int]) -> Masked | None:
    entries, moved, released = counts
    return Masked(name=name, entries=entries, moved=moved, released=released, where=where) if entries else None
