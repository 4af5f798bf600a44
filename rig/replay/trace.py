"""Follows one `train_step`, the run's or a reference's: its backward passes, and what each optimizer was given."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rig import virtual
from rig.hooks import capture
from rig.hooks.model_tensors import is_readable
from rig.patching import Patches
from rig.replay.copies import duplicate
from rig.sparse.layouts import peak

Gradients = dict[str, Tensor | None]


@dataclass
class Update:
    gradients: Gradients
    settings: list[dict[str, Any]]


class Trace:
    def __init__(self, trained: dict[str, Tensor], copying: bool = True) -> None:
        self._trained, self._copying = trained, copying
        self._names = {id(tensor): name for name, tensor in trained.items()}
        self._in_backward = False
        self._stepping: list[Optimizer] = []
        self.losses: list[float] = []  # of the backward passes before the first update
        self.backward: Gradients = {}  # as the last of those left them
        self.updates: list[Update] = []
        self.inherits = False  # the first backward pass added to gradients of an earlier step
        self.on_backward: Callable[[], None] = lambda: None
        self.on_update: Callable[[Optimizer, Update], None] = lambda optimizer, update: None

    @property
    def in_optimizer(self) -> bool:
        return bool(self._stepping)

    @property
    def applied(self) -> Gradients:
        """Each tensor's gradient at its first update."""
        first: Gradients = {}
        for update in self.updates:
            first |= {name: gradient for name, gradient in update.gradients.items() if name not in first}
        return first

    @property
    def repeats(self) -> bool:
        """Whether a tensor was updated more than once."""
        return sum(len(update.gradients) for update in self.updates) > len(self.applied)

    @contextmanager
    def following(self) -> Iterator["Trace"]:
        def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_backward or _is_hidden():  # checkpointing and modes call it again
                return original(tensors, *args, **kwargs)
            self._in_backward = True
            self.inherits |= not self.losses and self._has_gradients()
            try:
                original(tensors, *args, **kwargs)
                self._after_backward(tensors if isinstance(tensors, Sequence) else [tensors])
            finally:
                self._in_backward = False
            return None

        with Patches() as stack:
            stack.wrap(torch.autograd, "backward", backward)
            stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_step).remove)
            try:
                yield self
            finally:  # they refer to the copy, which must be freed at once
                self._trained, self._stepping = {}, []
                self.on_backward, self.on_update = lambda: None, lambda optimizer, update: None

    def _has_gradients(self) -> bool:
        with virtual.suspended():
            gradients = (tensor.grad for tensor in self._trained.values())
            return any(each is not None and is_readable(each) and peak(each) != 0 for each in gradients)

    def _after_backward(self, roots: Sequence[Any]) -> None:
        if not self.updates:
            with virtual.suspended():
                self.losses.append(sum(float(each.detach().sum().real) for each in roots if isinstance(each, Tensor)))
            self.backward = self._read(list(self._trained))
        self.on_backward()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_hidden():
            return None
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:  # a subclass's `super().step()`, or a sharding wrapper's inner optimizer
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._note_update(optimizer)
            return None

        def followed() -> Any:
            stepping, self._stepping = self._stepping, []
            loss = closure()
            self._stepping = stepping
            self._note_update(optimizer)
            return loss

        return (
            (args, {**kwargs, "closure": followed}) if "closure" in kwargs else ((args[0], followed, *args[2:]), kwargs)
        )

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not _is_hidden():
            del self._stepping[-1:]

    def _note_update(self, optimizer: Optimizer) -> None:
        named = (id(tensor) for group in optimizer.param_groups for tensor in group["params"])
        settings = [
            {key: value for key, value in group.items() if isinstance(value, float)} for group in optimizer.param_groups
        ]
        self.updates.append(Update(self._read([self._names[key] for key in named if key in self._names]), settings))
        self.on_update(optimizer, self.updates[-1])

    def _read(self, names: list[str]) -> Gradients:
        with virtual.suspended():
            gradients = {name: self._trained[name].grad if self._copying else None for name in names}
            return {
                name: None if each is None or not is_readable(each) else duplicate(each)
                for name, each in gradients.items()
            }


def _is_hidden() -> bool:
    """Unlike the hooks, a trace goes on while they are paused."""
    return torch.compiler.is_compiling() or capture.is_under_way()
