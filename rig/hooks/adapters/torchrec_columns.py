"""Notices a script that takes a sharded collection's output by position, though its order follows the plan."""

import weakref
from types import ModuleType
from typing import Any

from msgspec import Struct

from rig.hooks import frames
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches
from rig.store.events import ColumnsReordered


class _Use(Struct):
    """Of the outputs of one collection."""

    event: ColumnsReordered
    by_position: bool = False
    settled: bool = False  # the script has asked for the keys, or this has been journaled


class ColumnHooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._uses: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()  # by collection
        self._outputs: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()

    def patch(self, patches: Patches, jagged: ModuleType) -> None:
        around(patches, jagged.KeyedTensor, "values", self._by_position)
        for name in ("keys", "_key_indices"):  # indexing and `to_dict` use the second
            around(patches, jagged.KeyedTensor, name, self._by_key)

    def follow(self, collection: Any, name: str, output: Any, declared: list[str]) -> None:
        if (keys := list(output._keys)) != declared:
            event = ColumnsReordered(name=name, declared=declared, keys=keys)
            self._outputs[output] = self._uses.setdefault(collection, _Use(event))

    def journal(self) -> None:
        """Once the forward pass is over."""
        for use in list(self._uses.values()):
            if use.by_position and not use.settled:
                use.settled = True
                self._recorder.emit(use.event)

    def _by_position(self, original: Function, output: Any) -> Any:
        if (use := self._outputs.get(output)) is not None and not (use.by_position or use.settled):
            outside = (each for each in frames.stack() if frames.owner(each.f_code.co_filename) != "rig")
            caller = next(each for each in outside if each.f_code.co_name != "values")
            if not caller.f_globals.get("__name__", "").startswith("torchrec."):
                use.by_position, use.event.where = True, frames.caller()
        return original(output)

    def _by_key(self, original: Function, output: Any) -> Any:
        if (use := self._outputs.get(output)) is not None:
            use.settled = True
        return original(output)
