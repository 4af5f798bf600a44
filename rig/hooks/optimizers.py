"""Finds each outermost optimizer step, and the moment in it at which the gradients are ready."""

import sys
import weakref
from collections.abc import Callable
from functools import lru_cache
from itertools import chain, repeat
from operator import is_
from types import FrameType
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rig.hooks.adapters.zero import holder_of
from rig.hooks.clock import Clock
from rig.hooks.compiled import leave_uncompiled_itself, uncompiled, uncompiled_itself
from rig.hooks.model_tensors import may_be_sharded
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around, is_off
from rig.hooks.updates import Entry, UpdateReader
from rig.patching import Function, Patches

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Plan(Struct):
    """An optimizer's entries, while it holds the same parameters and the models have them under the same names."""

    walks: int
    ids: list[list[int]]  # of the parameters in each group
    names: list[str]
    groups: list[int]
    places: list[int]  # of each entry's parameter, among all the optimizer's


class OptimizerHooks:
    def __init__(self, recorder: Recorder, models: Models, clock: Clock, reader: UpdateReader) -> None:
        self._recorder, self._models, self._clock, self._reader = recorder, models, clock, reader
        # Ids stand for the parameters: the optimizer keeps them alive, and a weak reference breaks `swap_tensors`.
        self._names: weakref.WeakKeyDictionary[Optimizer, dict[int, list[str]]] = weakref.WeakKeyDictionary()
        self._plans: weakref.WeakKeyDictionary[Optimizer, _Plan] = weakref.WeakKeyDictionary()
        self._current: tuple[int, dict[int, list[str]]] = -1, {}  # after so many walks, the names by id
        self._shared: tuple[int, weakref.WeakSet[Optimizer]] | None = None  # likewise, those of synced parameters
        self._stepping: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unnamed = 0
        self.steps = 0
        self._inventory = 0
        self._stepped_in_graph = False
        self.on_update: list[Callable[[Optimizer], None]] = []

    def install(self, patches: Patches) -> None:
        around(patches, Optimizer, "add_param_group", self._add_group)
        # All optimizers share the code that calls the step hooks. torch's own break the graph right after it.
        leave_uncompiled_itself(patches, Optimizer.profile_hook_step(lambda: None))
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.callback(register_optimizer_step_post_hook(self._after_step).remove)

    def optimizers(self) -> list[Optimizer]:
        self.count_compiled_step()
        return list(self._names)

    def held(self) -> set[int]:
        """The ids of the parameters that some optimizer holds."""
        return {key for names in self._names.values() for key in names}

    def count_compiled_step(self) -> None:
        """Count a step that dynamo traced whole. Any of the optimizers may have made it."""
        if not self._stepped_in_graph:
            return
        self._stepped_in_graph = False
        self._recorder.step_in_graph("a compiled graph")
        for optimizer, names in list(self._names.items()):
            self._clock.before_update(optimizer)
            self._clock.after_update(optimizer, self._names)
            for history in (self._models.history[name] for name in chain(*names.values())):
                history.updates, history.applied, history.stale = history.updates + 1, False, None
                history.ever_applied |= history.reached

    def _add_group(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._recorder.observing("an optimizer's parameters", "step"):
            self._clock.expect(optimizer)
            self.entries(optimizer)

    def entries(self, optimizer: Optimizer) -> list[Entry]:
        groups = [group["params"] for group in optimizer.param_groups]
        ids, parameters = [list(map(id, group)) for group in groups], list(chain.from_iterable(groups))
        if (plan := self._plans.get(optimizer)) is not None and plan.walks == self._models.walks and plan.ids == ids:
            planned = list(map(parameters.__getitem__, plan.places))
            if all(map(is_, planned, map(self._models.registered, plan.names))):
                return list(map(Entry, plan.names, plan.groups, planned, repeat(False)))
        entries, places = self._find_entries(optimizer), {id(each): at for at, each in enumerate(parameters)}
        self._plans[optimizer] = _Plan(
            self._models.walks,
            ids,
            [each.name for each in entries],
            [each.group for each in entries],
            [places[id(each.parameter)] for each in entries],
        )
        return entries

    def _find_entries(self, optimizer: Optimizer) -> list[Entry]:
        self._shared = None
        given, skipped = self._names.setdefault(optimizer, {}), set[int]().union(*self._models.skipped.values())
        parameters = [(group, each) for group, each in parameters_of(optimizer) if id(each) not in skipped]
        current = self._names_of(parameters)
        unknown = [each for _, each in parameters if id(each) not in current]
        # The model may have been sharded since it was last searched.
        if unknown or any(id(each) not in given and may_be_sharded(each) for _, each in parameters):
            if new := [each for each in unknown if id(each) not in given]:
                self._models.adopt_owners(new)
            self._models.refresh()
            current = self._names_of(parameters)
        entries, in_use = [], {name for names in current.values() for name in names} if unknown else set()
        for group, parameter in parameters:
            if (key := id(parameter)) in current:
                given[key] = current[key]
            elif key not in given:  # in no module
                given[key] = [f"tensor#{self._unnamed}"]
                self._unnamed += 1
            for name in (name for name in given[key] if not self._models.is_fused(name)):
                entries.append(Entry(name, group, parameter, replaced=key not in current and name in in_use))
        return entries

    def _names_of(self, parameters: list[tuple[int, Tensor]]) -> dict[int, list[str]]:
        """By id, those that the models now have for these and others. A flat parameter has those of all its parts."""
        (walks, names), held = self._current, self._models.registered
        if walks != self._models.walks or not all(
            id(each) in names and all(held(name) is each for name in names[id(each)]) for _, each in parameters
        ):
            names = {}
            for name, parameter in self._models.parameters().items():
                names.setdefault(id(parameter), []).append(name)
            self._current = self._models.walks, names
        return names

    @uncompiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        if torch.compiler.is_compiling():
            self._stepped_in_graph = True  # dynamo repeats the assignment after each run of the graph
        if is_off() or _only_delegates(optimizer) or self._is_inner(optimizer):
            return None
        self._stepping.discard(optimizer)  # post hooks do not run after an exception
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradients_ready(optimizer)
            return None

        @uncompiled_itself
        def observed_closure() -> Any:  # until the closure has run, the gradients are the last step's
            loss = closure()
            self._after_closure(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    @uncompiled
    def _after_closure(self, optimizer: Optimizer) -> None:
        if torch.compiler.is_compiling():
            self._stepped_in_graph = True
        elif optimizer not in self._stepping:
            self._gradients_ready(optimizer)

    def _is_inner(self, optimizer: Optimizer) -> bool:
        """Whether another `step()` over the same parameters is on the stack: a subclass's, or a sharding wrapper's."""
        step = sys._getframe(2)
        outers, code = [], step.f_code
        frame: FrameType | None = step.f_back
        while frame is not None:
            if frame.f_code is code and not _only_delegates(outer := frame.f_locals["self"]):
                outers.append(outer)
            frame = frame.f_back
        if not outers:
            return False
        own = {id(parameter) for _, parameter in parameters_of(optimizer)}
        outers = [outer for outer in outers if not own or any(id(each) in own for _, each in parameters_of(outer))]
        if outers and outers[-1] is not optimizer:
            if self._names.pop(optimizer, None) is not None:
                self._plans.pop(optimizer, None)
                self._shared = None
            if holder_of(outers[-1]) is not optimizer:
                what = f"the state of the {type(optimizer).__name__} inside {type(outers[-1]).__name__}"
                self._recorder.unchecked("step", what, "an inner optimizer's state may be sharded")
        return bool(outers)

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        self._clock.before_update(optimizer)
        self._stepping.add(optimizer)
        self.steps += 1
        for listener in self.on_update:
            listener(optimizer)
        with self._recorder.observing("optimizer steps", "step", "gradient"):
            self._reader.before(optimizer, self.entries(optimizer))
            if self._inventory != self._models.inventories:
                self._inventory = self._models.inventories
                for name, kind in self._models.model_tensors().unsupported.items():
                    self._recorder.unchecked("step", name, f"the rig cannot read a {kind}")

    @uncompiled
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_off() or optimizer not in self._stepping or self._is_inner(optimizer):
            return
        self._stepping.discard(optimizer)
        with self._recorder.observing("optimizer steps", "step"):
            self._clock.after_update(optimizer, self._of_synced_parameters() or self._names)
            self._reader.after(optimizer)
        self._clock.after_reading()

    def _of_synced_parameters(self) -> weakref.WeakSet[Optimizer]:
        if self._shared is None or self._shared[0] != self._models.walks:
            history, named = self._models.history, self._names.items()
            shared = (each for each, names in named if any(history[name].synced for name in chain(*names.values())))
            self._shared = self._models.walks, weakref.WeakSet(shared)
        return self._shared[1]


def parameters_of(optimizer: Optimizer) -> list[tuple[int, Tensor]]:
    """Each with the index of its group."""
    return [(index, each) for index, group in enumerate(optimizer.param_groups) for each in group["params"]]


def _only_delegates(optimizer: Any) -> bool:
    """TorchRec's keyed optimizers update nothing: they step torch's optimizers, or set a kernel's rate."""
    kind: Any = type(optimizer)
    return _is_keyed(kind) and kind.step.__module__.startswith("torchrec.")


@lru_cache(256)
def _is_keyed(kind: type) -> bool:
    return any(each.__name__ == "KeyedOptimizer" for each in kind.__mro__)
