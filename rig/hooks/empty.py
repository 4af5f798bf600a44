"""Records the tensors that `to_empty` allocated, and that nothing has written to by the first update."""

import weakref
from collections.abc import Callable
from functools import partial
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
    former: str | None  # a buffer's values before `to_empty`, unless it was on the meta device

    @property
    def tensor(self) -> Tensor | None:
        return None if (module := self.module()) is None else _own(module).get(self.key)

    @property
    def is_untouched(self) -> bool:
        return (tensor := self.tensor) is not None and _identity(tensor) == self.identity


class _Buffers(dict[str, Tensor | None]):
    """Until the first update, it stands for the buffers of a module that trains with an empty one."""

    read: frozenset[str] = frozenset()

    def __getitem__(self, key: str) -> Tensor | None:
        self.read |= {key}
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved or copied model gets a plain dict, so that its file loads without the rig."""
        return dict, (), None, None, iter(self.items())


class EmptyHooks:
    def __init__(self, recorder: Recorder, models: Models, on_training: list[Callable[[nn.Module], None]]) -> None:
        self._recorder, self._models, self._on_training = recorder, models, on_training
        self._empty: list[_Empty] = []
        self._buffers: dict[int, list[_Empty]] = {}  # by the id of a module that has not trained yet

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
        if self._before_training in self._on_training:
            self._on_training.remove(self._before_training)
        if not self._empty:
            return
        empty, self._empty, self._buffers = self._empty, [], {}
        with self._recorder.observing(_WHAT, "placement"):
            modules = {id(module): module for each in empty if (module := each.module()) is not None}
            read = {key: _keys_read(module) for key, module in modules.items()}
            names, meter = self._models.model_tensors().tensors, self._recorder.meter
            for each in empty:
                if (tensor := each.tensor) is not None and id(tensor) in names and each.is_untouched:
                    named, nonzero = names[id(tensor)], meter.read(spread(dtensor.local(tensor), _PROBE).any())
                    event = Uninitialised(name=named.name, where=each.where, used=each.key in read[id(each.module())])
                    if_empty = partial(_if_empty, event, named.role == "buffer")
                    self._recorder.emit(meter.derive(if_empty, each.former, each.values, self._probe(tensor), nonzero))

    def _before_training(self, module: nn.Module) -> None:
        if empty := self._buffers.pop(id(module), None):
            with self._recorder.observing(_WHAT, "placement"):
                if type(module._buffers) is dict and any(each.is_untouched for each in empty):
                    vars(module)["_buffers"] = _Buffers(module._buffers)

    def _to_empty(self, original: Function, root: nn.Module, *args: Any, **kwargs: Any) -> Any:
        modules, former = list(root.modules()) if kwargs.get("recurse", True) else [root], {}
        with self._recorder.observing(_WHAT, "placement"):
            former = {
                (id(m), key): self._probe(each) for m in modules for key, each in _own(m).items() if key in m._buffers
            }
        result = original(root, *args, **kwargs)
        with self._recorder.observing(_WHAT, "placement"):
            where = frames.caller()
            for module in modules:
                for key, tensor in _own(module).items():
                    now = _identity(tensor), self._probe(tensor)
                    self._empty.append(
                        empty := _Empty(weakref.ref(module), key, *now, where, former.get((id(module), key)))
                    )
                    if key in module._buffers:
                        self._buffers.setdefault(id(module), []).append(empty)
            if self._before_training not in self._on_training:
                self._on_training.append(self._before_training)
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


def _keys_read(module: nn.Module) -> frozenset[str]:
    """The module gets a plain dict back."""
    if not isinstance(buffers := module._buffers, _Buffers):
        return frozenset()
    vars(module)["_buffers"] = dict(buffers)
    return buffers.read


def _if_empty(
    event: Uninitialised, is_buffer: bool, former: str | None, first: str, now: str, nonzero: bool
) -> Uninitialised | None:
    """A write through `.data` may give new memory the values that it had by chance: zeros, or the former ones."""
    event.used &= nonzero if former is None else former != now
    return event if first == now and (nonzero or is_buffer) else None
