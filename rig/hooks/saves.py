"""Records which of a model's parameters go into the files that `torch.save` and safetensors write."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rig.hooks import frames
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches
from rig.store.events import Saved
from rig.store.names import unwrapped, without_prefix

_MOST_SAVES = 16


class SaveHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models, self._saves = recorder, models, 0

    def install(self, patches: Patches) -> None:
        around(patches, torch, "save", self._save)
        patches.after_import("safetensors.torch", lambda module: around(patches, module, "save_file", self._save))

    def _save(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self._saves < _MOST_SAVES and args and isinstance(args[0], dict):
            with self._recorder.observing("a saved checkpoint", "step"):
                self._journal(dict(_shapes(args[0])))
        return original(*args, **kwargs)

    def _journal(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """A key is a parameter's name, since the values may be copies on the CPU."""
        event, history = Saved(where=frames.caller()), self._models.history
        trained = [
            each
            for each in self._models.model_tensors()
            if each.role == "parameter" and history[each.name].ever_applied
        ]
        keys = {
            each.name: [k for n in (each.name, *each.aliases) if (k := unwrapped(without_prefix(n))) in shapes]
            for each in trained
        }
        models = {each.model for each in trained if keys[each.name]}
        for each in (each for each in trained if each.model in models):
            if not keys[each.name]:
                event.missing.append(each.name)
            elif shapes[keys[each.name][0]] == each.describe().shape:
                event.names.append(each.name)
            else:
                event.joined.append(each.name)
        if models:
            self._saves += 1
            self._recorder.emit(event)


def _shapes(saved: Mapping[Any, Any], depth: int = 2) -> Iterator[tuple[str, tuple[int, ...]]]:
    for key, value in dict.items(saved) if isinstance(saved, dict) else ():
        if isinstance(value, Tensor) and isinstance(key, str) and not value.is_nested:
            yield unwrapped(key), tuple(value.size())
        elif depth and isinstance(value, dict):
            yield from _shapes(value, depth - 1)
