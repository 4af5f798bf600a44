"""Looks at the models and their sparse operands as a forward pass begins."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from rig.hooks import activities
from rig.hooks.clock import Clock
from rig.hooks.lookups import Lookups
from rig.hooks.model_tensors import TABLES, NamedTensor, is_readable, keeps_statistics, tensors_in
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, is_off
from rig.patching import Patches
from rig.sparse.layouts import is_sparse
from rig.store.events import ENTERING_DDP, Inspected, InvalidSparse

_INSPECTIONS_OF_CONSTANTS = 2


class ForwardHooks:
    def __init__(self, recorder: Recorder, models: Models, clock: Clock) -> None:
        self._recorder, self._models, self._clock = recorder, models, clock
        self._inspected = False
        self._inspections = 0
        self._lookups = Lookups(recorder, models)
        self._operands: dict[str, tuple[Hashable, str]] = {}  # by name: the meter's stamp, and the fingerprint
        self._inputs: set[tuple[int, int]] = set()
        self.tables_called: set[int] = set()  # ids of this step's lookup modules, replicas included
        self.listeners: list[Callable[[nn.Module, tuple[Any, ...]], None]] = []
        recorder.on_step(self._reset)

    def install(self, patches: Patches) -> None:
        patches.callback(register_module_forward_pre_hook(self._before_forward).remove)

    def _reset(self) -> None:
        self._inspected = False
        self._inputs.clear()
        self.tables_called.clear()

    def _before_forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if is_off():
            return
        training, replica = torch.is_grad_enabled(), "_is_replica" in vars(module)
        if training and not replica:
            self._clock.training_goes_on()
        self._recorder.heartbeat("forward" if training else "forward without gradients")
        # A global pre-hook is not given the keyword arguments, but its caller has them.
        if keywords := sys._getframe(1).f_locals.get("kwargs"):
            inputs = (*inputs, keywords)
        if isinstance(module, TABLES):
            self.tables_called.add(id(module))
            self._lookups.note(module, inputs)
        if replica:
            return
        unseen = not self._models.knows(module) or (self._recorder.sampled and not self._inspected)
        if unseen or (self._recorder.sampled and not all(map(_is_plain, inputs))):
            with self._recorder.observing("the models at forward", "placement", "gradient"):
                self._look(module, inputs)
        for listener in self.listeners:
            listener(module, inputs)
        if isinstance(module, DistributedDataParallel):
            activities.begin(ENTERING_DDP)

    def _look(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self._models.adopt(module) or not self._inspected:
            self._inspected = True
            self._inspect()
        for name, tensor in tensors_in(inputs, f"{type(module).__name__}'s input"):
            if is_sparse(tensor) and is_readable(tensor) and (key := (id(tensor), tensor._nnz())) not in self._inputs:
                self._inputs.add(key)
                self._validate(name, tensor)

    def _inspect(self) -> None:
        model_tensors = self._models.model_tensors()
        self._models.journal(model_tensors)
        early = self._inspections < _INSPECTIONS_OF_CONSTANTS
        self._inspections += 1
        if any(isinstance(module, torch.jit.ScriptModule) for _, module in model_tensors.modules.values()):
            for family in ("placement", "gradient"):
                self._recorder.unchecked(family, "the inside of TorchScript modules", "no hook can run there")
        event = Inspected(operands={}, constants={})
        for named in model_tensors:
            if is_sparse(named.tensor) and is_readable(named.tensor):
                self._inputs.add((id(named.tensor), named.tensor._nnz()))
                by_value = self._fingerprint(named.name, named.tensor)
                if not named.tensor.requires_grad:
                    event.operands[named.name] = by_value
            elif early and self._may_be_constant(named):
                event.constants[named.name] = self._recorder.meter.fingerprint(named.tensor)
        self._recorder.emit(event)

    def _may_be_constant(self, named: NamedTensor) -> bool:
        fixed = named.role != "parameter" and not named.tensor.requires_grad and is_readable(named.tensor)
        return fixed and not self._models.history[named.name].synced and not keeps_statistics(named.module, named.name)

    def _fingerprint(self, name: str, tensor: Tensor) -> str:
        """Validating and coalescing cost more than reading, so they are done again only after a change."""
        meter = self._recorder.meter
        stamp = meter.stamp(tensor)
        if name not in self._operands or self._operands[name][0] != stamp:
            self._operands[name] = (stamp, meter.fingerprint(meter.canonical(tensor, self._validate(name, tensor))))
        return self._operands[name][1]

    def _validate(self, name: str, tensor: Tensor) -> str | None:
        return journal_violation(self._recorder, tensor, lambda problem: InvalidSparse(name=name, problem=problem))


def journal_violation(recorder: Recorder, tensor: Tensor, event: Callable[[str], InvalidSparse | None]) -> str | None:
    if not is_sparse(tensor):
        return None
    problem = recorder.meter.violation(tensor)
    recorder.emit(recorder.meter.derive(lambda problem: event(problem) if problem else None, problem))
    return problem


def _is_plain(value: object) -> bool:
    if type(value) is Tensor or type(value) is nn.Parameter:  # a subclass may raise when asked for its layout
        return value.layout is torch.strided
    return isinstance(value, int | float | str | None)
