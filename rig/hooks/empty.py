"""Records the tensors that `to_empty` allocated, and that nothing has written to by the first update."""

import weakref
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from rig.hooks import frames
from rig.hooks.adapters import dtensor
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.readings import spread
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches
from rig.store.events import Uninitialised

_WHAT = "tensors from to_empty"
_PROBE = 256  # values


class _Empty(Struct):
    module: weakref.ref[nn.Module]
    key: str
    identity: tuple[int, int]  # a write through `.data` changes only the values
    values: str
    where: str | None

    @property
    def tensor(self) -> Tensor | None:
        return None if (module := self.module()) is None else _own(module).get(self.key)

    @property
    def is_untouched(self) -> bool:
        return (tensor := self.tensor) is not None and _identity(tensor) == self.identity


class EmptyHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._empty: list[_Empty] = []

    def install(self, patches: Patches) -> None:
        around(patches, nn.Module, "to_empty", self._to_empty)

    def forget_written(self) -> None:
        with self._recorder.observing(_WHAT, "placement"):
            self._empty = [each for each in self._empty if each.is_untouched]

    def accept_versions(self) -> None:
        """DDP's broadcast writes to every tensor, and on its first rank leaves the values."""
        with self._recorder.observing(_WHAT, "placement"):
            for each in self._empty:
                each.identity = each.identity if (tensor := each.tensor) is None else _identity(tensor)

    def at_update(self, *_: Any) -> None:
        if not self._empty:
            return
        empty, self._empty = self._empty, []
        with self._recorder.observing(_WHAT, "placement"):
            names, meter = self._models.model_tensors().tensors, self._recorder.meter
            for each in empty:
                if (tensor := each.tensor) is not None and id(tensor) in names and each.is_untouched:
                    event = Uninitialised(name=names[id(tensor)].name, where=each.where)
                    # New memory is often zero, and so is a weight that is set to zero through `.data`.
                    shows = names[id(tensor)].role == "buffer" or meter.read(
                        spread(dtensor.local(tensor), _PROBE).any()
                    )
                    self._recorder.emit(meter.derive(_if_equal, event, each.values, self._probe(tensor), shows))

    def _to_empty(self, original: Function, root: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(root, *args, **kwargs)
        with self._recorder.observing(_WHAT, "placement"):
            where = frames.caller()
            for module in root.modules() if kwargs.get("recurse", True) else [root]:
                for key, tensor in _own(module).items():
                    self._empty.append(_Empty(weakref.ref(module), key, _identity(tensor), self._probe(tensor), where))
        return result

    def _probe(self, tensor: Tensor) -> str:
        return self._recorder.meter.fingerprint(spread(dtensor.local(tensor), _PROBE))


def _own(module: nn.Module) -> dict[str, Tensor]:
    found = ((key, each) for key, each in (module._parameters | module._buffers).items() if each is not None)
    return {
        key: each
        for key, each in found
        if is_readable(local := dtensor.local(each)) and local.layout is torch.strided and local.numel() > 1
    }


def _identity(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), tensor._version + dtensor.local(tensor)._version


def _if_equal(event: Uninitialised, before: str, now: str, shows: bool) -> Uninitialised | None:
    return event if shows and before == now else None
