"""Follows weights that the script has tied, and records those that are two parameters by the time that they train.

It also follows frozen tables, since one that replaces them does not inherit that either.
"""

import weakref
from typing import Any

from msgspec import Struct
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from rig.hooks import frames
from rig.hooks.model_tensors import TABLES, is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, is_off
from rig.patching import Patches
from rig.store.events import Unfrozen, Untied

_WHAT = "tied weights"
_Slot = tuple[weakref.ref[nn.Module], str]


class _Tie(Struct):
    slots: list[_Slot]
    where: str | None
    assigned: bool = False  # the script itself has since put another parameter or module in one of the places


class TieHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._slots: dict[int, _Slot] = {}  # by the id of a parameter: where it was last registered
        self._ties: list[_Tie] = []
        self._unfrozen: list[tuple[_Slot, str | None]] = []
        self._inventory = -1

    def install(self, patches: Patches) -> None:
        patches.callback(register_module_parameter_registration_hook(self._parameter_set).remove)
        patches.callback(register_module_module_registration_hook(self._module_set).remove)

    def at_update(self, *_: Any) -> None:
        self._slots.clear()
        self._ties = [tie for tie in self._ties if all(module() is not None for module, _ in tie.slots)]
        if self._unfrozen:
            with self._recorder.observing(_WHAT, "step"):
                self._journal_unfrozen()
        if not self._ties or self._inventory == self._models.inventories:
            return
        self._inventory = self._models.inventories
        with self._recorder.observing(_WHAT, "step"):
            names = {id(each): name for name, each in self._models.trainables().items()}
            for tie in self._ties:
                first, second = map(_held, tie.slots)
                if id(first) in names and id(second) in names and _are_apart(first, second):
                    event = Untied(name=names[id(second)], other=names[id(first)], assigned=tie.assigned)
                    event.where = tie.where
                    self._recorder.tell(event)

    def _journal_unfrozen(self) -> None:
        names = {id(each): name for name, each in self._models.trainables().items()}
        while self._unfrozen:
            slot, where = self._unfrozen.pop()
            if name := names.get(id(_held(slot))):
                self._recorder.tell(Unfrozen(name=name, where=where))

    def _parameter_set(self, module: nn.Module, key: str, parameter: Tensor | None) -> None:
        if is_off() or parameter is None:
            return
        with self._recorder.observing(_WHAT, "step"):
            slot, earlier = (weakref.ref(module), key), self._slots.get(id(parameter))
            for tie in (each for each in self._ties if _has(each, module, key)):
                tie.assigned |= _is_by_user()
            if earlier is not None and earlier[0]() is not module and _held(earlier) is parameter:
                self._ties.append(_Tie([earlier, slot], frames.caller()))
            self._slots[id(parameter)] = slot

    def _module_set(self, parent: nn.Module, key: str, new: nn.Module | None) -> None:
        """A table that is replaced, as by a larger one, stays tied only if the script ties it again."""
        if is_off() or new is None or (old := vars(parent).get("_modules", {}).get(key)) is None:
            return
        weights = [vars(each).get("_parameters", {}).get("weight") for each in (old, new) if isinstance(each, TABLES)]
        if [each.requires_grad for each in weights if each is not None] == [False, True]:
            self._unfrozen.append(((weakref.ref(new), "weight"), frames.caller()))
        for tie in self._ties:
            for index, (module, name) in enumerate(tie.slots):
                if module() is old and old is not new:
                    tie.slots[index], tie.assigned = (weakref.ref(new), name), True


def _held(slot: _Slot) -> Tensor | None:
    module = slot[0]()
    return None if module is None else vars(module).get("_parameters", {}).get(slot[1])


def _has(tie: _Tie, module: nn.Module, key: str) -> bool:
    return any(each() is module and name == key for each, name in tie.slots)


def _are_apart(first: Any, second: Any) -> bool:
    plain = is_readable(first) and is_readable(second) and not (first.is_sparse or second.is_sparse)
    return first is not second and not (plain and first.data_ptr() == second.data_ptr())


def _is_by_user() -> bool:
    callers = (frame for frame in frames.stack() if frame.f_code.co_name not in ("register_parameter", "__setattr__"))
    owners = (frames.owner(frame.f_code.co_filename) for frame in callers)
    return next((each for each in owners if each != "rig"), None) != "torch"
