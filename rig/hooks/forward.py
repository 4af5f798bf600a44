"""Looks at the models and their sparse operands as a forward pass begins."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rig.hooks.holdings import TABLES, is_readable, tensors_in
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, is_off
from rig.journal.events import Inspected, InvalidSparse
from rig.sparse.fingerprints import fingerprint
from rig.sparse.invariants import violation
from rig.sparse.layouts import coalesced, is_sparse


class ForwardHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._inspected = False
        self._operands: dict[str, tuple[str, str]] = {}  # by name: the fingerprints as stored and as coalesced
        self._inputs: set[tuple[int, int]] = set()
        self.tables_called: set[int] = set()  # ids of this step's lookup modules, replicas included
        recorder.on_step(self._reset)

    def install(self, stack: ExitStack) -> None:
        stack.callback(register_module_forward_pre_hook(self._before_forward).remove)

    def _reset(self) -> None:
        self._inspected = False
        self._inputs.clear()
        self.tables_called.clear()

    def _before_forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if is_off():
            return
        if isinstance(module, TABLES):
            self.tables_called.add(id(module))
        if "_is_replica" in vars(module):
            return
        with self._recorder.observing("the models at forward", "placement", "gradient"):
            if self._models.adopt(module) or not self._inspected:
                self._inspected = True
                self._inspect()
            for name, tensor in tensors_in(inputs, f"{type(module).__name__}'s input"):
                if is_sparse(tensor) and (key := (id(tensor), tensor._nnz())) not in self._inputs:
                    self._inputs.add(key)
                    self._validate(name, tensor)

    def _inspect(self) -> None:
        holdings = self._models.holdings()
        self._models.journal(holdings)
        operands = {}
        for held in holdings:
            if is_sparse(held.tensor) and is_readable(held.tensor):
                self._inputs.add((id(held.tensor), held.tensor._nnz()))
                by_value = self._fingerprint(held.name, held.tensor)
                if not held.tensor.requires_grad:
                    operands[held.name] = by_value
        self._recorder.emit(Inspected(operands=operands))

    def _fingerprint(self, name: str, tensor: Tensor) -> str:
        """Validating and coalescing cost more than reading, so they are done again only when a bit has changed."""
        stored = fingerprint(tensor) + str(tensor.is_sparse and tensor.is_coalesced())
        if name not in self._operands or self._operands[name][0] != stored:
            self._operands[name] = (stored, fingerprint(coalesced(tensor)) if self._validate(name, tensor) else stored)
        return self._operands[name][1]

    def _validate(self, name: str, tensor: Tensor) -> bool:
        if is_readable(tensor) and (problem := violation(tensor)):
            self._recorder.emit(InvalidSparse(name=name, problem=problem))
            return False
        return True
