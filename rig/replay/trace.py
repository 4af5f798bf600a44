"""Records one step, of the run or of a reference: its backward passes, and the gradients that each optimizer gets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rig import devices
from rig.hooks import capture
from rig.hooks.adapters import dtensor
from rig.hooks.model_tensors import is_readable
from rig.patching import Patches
from rig.replay.optimizer_steps import OptimizerSteps
from rig.replay.snapshot import duplicate
from rig.sparse.layouts import peak

Gradients = dict[str, Tensor | None]
_PAIRWISE = ("MmBackward", "CdistBackward", "EuclideanDistBackward")
_VIEWS = ("TBackward", "TransposeBackward", "PermuteBackward", "ToCopyBackward")


@dataclass
class Update:
    gradients: Gradients
    settings: list[dict[str, Any]]


class Listener:
    """Is called during a traced step. It can read the step, change its gradients, or stop it."""

    def before_step(self, trace: "Trace") -> None: ...
    def after_backward(self, trace: "Trace") -> None: ...
    def before_update(self, trace: "Trace", optimizer: Optimizer) -> None: ...


class Trace:
    def __init__(self, trained: dict[str, Tensor], *listeners: Listener, copying: bool = True) -> None:
        self.trained, self._listeners, self._copying = trained, listeners, copying
        self._names = {id(tensor): name for name, tensor in trained.items()}
        self.in_backward = False
        self.optimizer_steps = OptimizerSteps()
        self.losses: list[float] = []  # of the backward passes before the first update
        self.backward: Gradients = {}  # after the last of those passes
        self.updates: list[Update] = []
        self.accumulates = False  # the first backward pass added to the gradients of an earlier step
        self.pairs_samples = False

    @property
    def applied(self) -> Gradients:
        """Each tensor's gradient at its first update."""
        first: Gradients = {}
        for update in self.updates:
            first |= {name: gradient for name, gradient in update.gradients.items() if name not in first}
        return first

    @property
    def updates_twice(self) -> bool:
        return sum(len(update.gradients) for update in self.updates) > len(self.applied)

    @contextmanager
    def recording(self) -> Iterator["Trace"]:
        for listener in self._listeners:
            listener.before_step(self)
        with Patches() as patches:
            self.optimizer_steps.install(patches, _builds_a_graph, self._record_update)
            patches.wrap(torch.autograd, "backward", self._backward)
            try:
                yield self
            finally:  # these refer to the copy of the model, which must be freed at once
                self.trained, self._listeners, self.optimizer_steps.depth = {}, (), 0

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self.in_backward or _builds_a_graph():  # checkpointing and torch function modes call it again
            return original(tensors, *args, **kwargs)
        self.in_backward = True
        self.pairs_samples |= not self.updates and _pairs_samples(
            tensors if isinstance(tensors, Sequence) else [tensors]
        )
        self.accumulates |= not self.losses and self._has_gradients()
        try:
            original(tensors, *args, **kwargs)
            self._record_backward(tensors if isinstance(tensors, Sequence) else [tensors])
        finally:
            self.in_backward = False

    def _has_gradients(self) -> bool:
        with devices.current.suspended():
            gradients = (_local_gradient(tensor) for tensor in self.trained.values())
            return any(each is not None and is_readable(each) and peak(each) != 0 for each in gradients)

    def _record_backward(self, roots: Sequence[Any]) -> None:
        if not self.updates:
            with devices.current.suspended():
                self.losses.append(sum(float(each.detach().sum().real) for each in roots if isinstance(each, Tensor)))
            self.backward = self._copy_gradients(self.trained)
        for listener in self._listeners:
            listener.after_backward(self)

    def _record_update(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        names = [self._names[id(each)] for group in groups for each in group["params"] if id(each) in self._names]
        settings = [{key: value for key, value in group.items() if isinstance(value, float)} for group in groups]
        self.updates.append(Update(self._copy_gradients(names), settings))
        for listener in self._listeners:
            listener.before_update(self, optimizer)

    def _copy_gradients(self, names: Iterable[str]) -> Gradients:
        with devices.current.suspended():
            found = {name: _local_gradient(self.trained[name]) if self._copying else None for name in names}
            return {name: duplicate(g) if g is not None and is_readable(g) else None for name, g in found.items()}


def _pairs_samples(roots: Sequence[Any]) -> bool:
    """Whether the loss has a square matrix of products or distances between two activations."""
    nodes = [each.grad_fn for each in roots if isinstance(each, Tensor) and each.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        inputs = [each for each, _ in node.next_functions if each is not None]
        if node.name().startswith(_PAIRWISE) and not any(map(_is_weight, inputs)):
            shape = node._input_metadata[0].shape
            if len(shape) == 2 and shape[0] > 1 and shape[1] % shape[0] == 0:
                return True
        nodes += (each for each in inputs if each not in seen)
        seen.update(inputs)
    return False


def _is_weight(node: Any) -> bool:
    """Also if it is transposed or cast."""
    while node.name().startswith(_VIEWS) and node.next_functions[0][0] is not None:
        node = node.next_functions[0][0]
    return hasattr(node, "variable")


def _local_gradient(tensor: Tensor) -> Tensor | None:
    """Of a sharded parameter, this rank's shard."""
    return None if (gradient := tensor.grad) is None else dtensor.local(gradient)


def _builds_a_graph() -> bool:
    """A trace is off only then. Unlike the hooks, it keeps recording while they are paused."""
    return torch.compiler.is_compiling() or capture.is_under_way()
