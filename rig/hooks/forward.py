"""Reads the models and their sparse operands as a forward pass begins."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rig.containers import instances
from rig.hooks import frames
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.adjacency import journal_links
from rig.hooks.clock import Clock
from rig.hooks.eval_dropout import EvalDropoutHooks
from rig.hooks.host_copies import SLOTS, HostCopies, can_copy
from rig.hooks.inputs import InputHooks
from rig.hooks.lookups import FirstLookups
from rig.hooks.manual_updates import ManualUpdates
from rig.hooks.model_tensors import TABLES, NamedTensor, is_readable, keeps_statistics, tensors_in
from rig.hooks.models import Models
from rig.hooks.readings import journal_violation
from rig.hooks.recorder import Recorder, is_off
from rig.patching import Patches
from rig.sparse.host import Array
from rig.sparse.layouts import is_sparse
from rig.store.events import Inspected, InvalidSparse, OutOfRange

_INSPECTIONS_OF_CONSTANTS = 2
_SCALARS = (int, float, str, type(None))
_PLAIN = tuple(table.forward for table in TABLES)


class _Lookups:
    """Records the range of each lookup's ids on a GPU, where the assert names no table and some later call raises."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models, self._copies = recorder, models, HostCopies()
        self._recent: deque[tuple[int, Array, str | None]] = deque(maxlen=SLOTS // 2)
        recorder.on_device_failure.append(self._journal)

    def note(self, table: nn.Module, inputs: tuple[Any, ...]) -> None:
        """A subclass's `forward`, or a hook of the table's own, may yet map the ids into range."""
        if not self._recorder.meter.deferred or type(table).forward not in _PLAIN or table._forward_pre_hooks:
            return
        with self._recorder.observing("the ids of a lookup", "gradient"):
            ids = inputs[0].get("input") if inputs and isinstance(inputs[0], dict) else next(iter(inputs), None)
            if can_copy() and isinstance(ids, Tensor) and _are_ids(ids):
                torch.aminmax(ids, out=(extremes := ids.new_empty(2)).unbind())
                self._recent.append((_key(table), self._copies.add(extremes), frames.caller()))

    def _journal(self) -> None:
        with self._recorder.observing("the ids of a lookup", "gradient"):
            if event := next(self._out_of_range(), None):
                self._recorder.tell(event)

    def _out_of_range(self) -> Iterator[OutOfRange]:
        tables = {_key(named.table): named for named in self._models.model_tensors() if named.table is not None}
        for key, (low, high), where in self._recent.copy():
            if (named := tables.get(key)) and (low < 0 or high >= named.tensor.shape[0]):
                yield OutOfRange(name=named.name, id=int(low if low < 0 else high), rows=len(named.tensor), where=where)


def _key(table: nn.Module) -> int:
    """The same for a table and its DataParallel replicas, which share its hooks."""
    return id(table._forward_pre_hooks)


def _are_ids(ids: Tensor) -> bool:
    plain = is_readable(ids) and ids.layout is torch.strided
    return plain and ids.dtype in (torch.int32, torch.int64) and ids.numel() > 0


class ForwardHooks:
    def __init__(
        self,
        recorder: Recorder,
        models: Models,
        clock: Clock,
        inputs: InputHooks,
        manual: ManualUpdates,
        adapters: Sequence[Adapter],
    ) -> None:
        self._recorder, self._models, self._clock = recorder, models, clock
        self._input_hooks, self._manual = inputs, manual
        self._adapters_of: Callable[[weakref.ref[Any]], list[Adapter]]
        self._adapters_of = lru_cache(1024)(lambda kind: [each for each in adapters if each.matches(kind())])
        self._inspected = False
        self._inspections = 0
        self._lookups, self._first_lookups = _Lookups(recorder, models), FirstLookups(recorder, models)
        self._operands: dict[str, tuple[Hashable, str]] = {}  # by name: the meter's stamp, and the fingerprint
        self._seen: set[tuple[int, int]] = set()  # id and nnz of the sparse tensors validated in this step
        self._dropout = EvalDropoutHooks(recorder, models)
        self.on_training: list[Callable[[nn.Module], None]] = []
        recorder.on_step.append(self._reset)

    def install(self, patches: Patches) -> None:
        patches.callback(register_module_forward_pre_hook(self._before_forward).remove)
        self._dropout.install(patches)

    def before_backward(self, roots: Sequence[object]) -> None:
        """A script may call `forward` itself, which runs no hook. If that calls no module either, look now."""
        if self._recorder.sampled and not self._inspected:
            with self._recorder.observing("the models at backward", "placement", "gradient"):
                self._models.adopt_unused()
                self._inspected = True
                self._inspect()
        self._first_lookups.before_backward(roots)

    def _reset(self) -> None:
        self._inspected = False
        self._seen.clear()

    def _before_forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if is_off():
            return
        # A global pre-hook is not given the keyword arguments, but its caller has them.
        if keywords := sys._getframe(1).f_locals.get("kwargs"):
            inputs = (*inputs, keywords)
        training, replica = torch.is_grad_enabled(), "_is_replica" in vars(module)
        if training and not replica:
            self._manual.training_continues()
            self._clock.training_continues()
            for listener in self.on_training:
                listener(module)
        self._recorder.heartbeat("forward" if training else "forward without gradients")
        if isinstance(module, TABLES):
            self._models.tables_called.add(id(module))
            self._lookups.note(module, inputs)
            if training and not replica and self._recorder.sampled:
                self._first_lookups.before_lookup(module, inputs)
        if not replica:
            self._read(module, inputs)
            self._input_hooks.before_forward(module, inputs)
            if not module.training:
                self._dropout.before_forward(module, inputs)
        for adapter in self._adapters_of(weakref.ref(type(module))):
            adapter.before_forward(module)

    def _read(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        unseen = not self._models.knows(module) or (self._recorder.sampled and not self._inspected)
        if not unseen and (not self._recorder.sampled or all(map(_is_plain, inputs))):
            return
        with self._recorder.observing("the models at forward", "placement", "gradient"):
            if self._models.adopt(module) or not self._inspected:
                self._inspected = True
                self._inspect()
            for name, tensor in () if _is_plain(inputs) else tensors_in(inputs, f"{type(module).__name__}'s input"):
                if is_sparse(tensor) and is_readable(tensor) and (key := (id(tensor), tensor._nnz())) not in self._seen:
                    self._seen.add(key)
                    self._validate(name, tensor)

    def _inspect(self) -> None:
        event = Inspected()
        for name, tensor in self._models.refresh().items():
            if is_readable(tensor):
                self._seen.add((id(tensor), tensor._nnz()))
                by_value = self._fingerprint(name, tensor)
                if not tensor.requires_grad:
                    event.operands[name] = by_value
        self._inspections += 1
        if self._inspections <= _INSPECTIONS_OF_CONSTANTS:
            self._models.journal(model_tensors := self._models.model_tensors())
            constants = {named.name: named.tensor for named in model_tensors if self._may_be_constant(named)}
            event.constants = self._recorder.meter.fingerprints(constants)
            journal_links(self._recorder, model_tensors)
        self._recorder.emit(event)

    def _may_be_constant(self, named: NamedTensor) -> bool:
        fixed = named.shard is None and not named.tensor.requires_grad and is_readable(named.tensor)
        fixed = fixed and not is_sparse(named.tensor)
        return fixed and not self._models.history[named.name].synced and not keeps_statistics(named.module, named.name)

    def _fingerprint(self, name: str, tensor: Tensor) -> str:
        """Validating and coalescing cost more than reading, so they are done again only after a change."""
        meter = self._recorder.meter
        stamp = meter.stamp(tensor)
        if name not in self._operands or self._operands[name][0] != stamp:
            canonical = meter.canonical(tensor, self._validate(name, tensor))
            self._operands[name] = (stamp, meter.fingerprint(canonical))
        return self._operands[name][1]

    def _validate(self, name: str, tensor: Tensor) -> str | None:
        return journal_violation(self._recorder, tensor, lambda problem: InvalidSparse(name=name, problem=problem))


def _is_plain(value: object) -> bool:
    """Whether it surely holds no sparse tensor."""
    if type(value) is Tensor or type(value) is nn.Parameter:  # a subclass may raise when asked for its layout
        return value.layout is torch.strided
    if type(value) is tuple or type(value) is list or type(value) is dict:
        return all(map(_is_plain, instances(value, (Tensor,))))
    return isinstance(value, _SCALARS)
