"""Tells whether a walk of the models would find anything new, in a small fraction of the time of that walk.

Scripts and wrappers write to a module's dicts directly, so no hook sees every change. The outline is therefore read
again each time, with loops that run in C. It holds no tensor and no module, and a module's class only weakly:
that of a parametrized module refers to the module.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter, call, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from rig import devices
from rig.containers import find, instances
from rig.hooks.model_tensors import ModelTensors, may_hold_tensors
from rig.sparse.layouts import is_sparse

_NAMED = 16  # tensors in one attribute. Of any more, only new kinds count, so that a list of losses may grow
_HELD = (Tensor, nn.Module)
_PLAIN = {Tensor, nn.Parameter}
_FIELDS = ("shape", "dtype", "device", "layout", "requires_grad", "is_leaf")
_fields, _kind = attrgetter(*_FIELDS), attrgetter("dtype", "device", "layout")
_stores, _table = attrgetter("_parameters", "_buffers", "_modules"), attrgetter("sparse", "max_norm")
_needs_gradient = attrgetter("requires_grad")
_keys, _values = methodcaller("keys"), methodcaller("values")  # a TorchScript module's stores are no dicts
_flat = chain.from_iterable


class Outline:
    """All that a `ModelTensors` and its inventory depend on. Make it right after the walk."""

    def __init__(self, found: ModelTensors) -> None:
        modules = [module for _, module in found.modules.values()]
        self._modules = list(map(weakref.ref, modules))
        tables = {id(each.table) for each in found}
        self._tables = [at for at, each in enumerate(modules) if id(each) in tables]
        self._searched = [at for at, each in enumerate(modules) if id(each) in found.searched]
        attributes = _flat(vars(modules[at]).items() for at in self._searched)
        self._opened = [at for at, (name, value) in enumerate(attributes) if may_hold_tensors(name, value)]
        registered = {id(each) for module in modules for each in module._parameters.values()}
        # A wrapper may keep a shard apart, while the module holds the gathered parameter.
        self._shards: list[Callable[[], Tensor | None]] = [
            each.shard.parameter for each in found if each.shard is not None and id(each.tensor) not in registered
        ]
        self._outline: list[Any] = []
        tensors = self._read(self._outline.append, modules)
        places = {id(each): at for at, each in enumerate(tensors or ())}
        self._sparse = {each.name: places.get(id(each.tensor)) for each in found if is_sparse(each.tensor)}

    def sparse_tensors(self) -> dict[str, Tensor] | None:
        """By name. `None` if the models have changed."""
        modules: list[Any] = list(map(call, self._modules))
        earlier = iter(self._outline)
        tensors = self._read(lambda part: part != next(earlier), modules)
        if tensors is None or None in self._sparse.values():
            return None
        return {name: tensors[at] for name, at in self._sparse.items() if at is not None}

    def _read(self, differs: Callable[[Any], object], modules: list[Any]) -> list[Tensor] | None:
        """Each part of the outline tells where to read the next, so this stops at the first that `differs`."""
        if differs(list(map(weakref.ref, map(type, modules)))):
            return None
        stores, spaces = list(_flat(map(_stores, modules))), [modules[at].__dict__ for at in self._searched]
        filled, attributes = list(filter(None, stores)), list(_flat(map(dict.values, spaces)))
        held, names = list(_flat(map(_values, filled))), list(_flat(spaces))
        if differs([list(map(len, stores)), list(_flat(map(_keys, filled))), names, list(map(type, attributes))]):
            return None
        contents, seen = list[object](), set[int]()
        for at in self._opened:
            if id(value := attributes[at]) not in seen:  # the modules may share a large configuration
                seen.add(id(value))
                if inside := instances(value, _HELD):
                    contents.append((at, _open(value, inside, held)))
        held += map(call, self._shards)
        tensors = [each for each in held if isinstance(each, Tensor)]
        others = [isinstance(each, Tensor) or id(each) for each in held]  # the outline's modules are known to be alive
        tables = [_table(modules[at]) for at in self._tables]
        return None if differs([contents, others, tables, _aliases(tensors), _describe(tensors)]) else tensors


def _open(value: object, inside: list[Any], held: list[Any]) -> object:
    """Add an attribute's tensors and modules to `held`. Returns their paths."""
    named, kinds = len(inside), None
    if named > _NAMED and (kinds := _kinds_of_results(inside[_NAMED:])) is not None:
        named = _NAMED
    held += inside[:named]
    return [path for path, _ in islice(find(value, _HELD, ""), named)], kinds


def _kinds_of_results(items: list[Any]) -> object:
    """`None` unless they are all plain, dense tensors that are not trained."""
    if set(map(type, items)) != {Tensor} or any(each.grad_fn is None for each in filter(_needs_gradient, items)):
        return None
    kinds = set(map(_kind, items))
    return (kinds, set(_emulated_devices(items))) if all(each[-1] is torch.strided for each in kinds) else None


def _aliases(tensors: Sequence[Tensor]) -> list[int]:
    """Which of them are one tensor. A buffer that each step replaces with a like one changes nothing."""
    ids = list(map(id, tensors))
    last = dict(zip(ids, range(len(ids)), strict=True))
    return [] if len(last) == len(ids) else list(map(last.__getitem__, ids))


def _describe(tensors: Sequence[Tensor]) -> object:
    types, placed = list(map(type, tensors)), list(_emulated_devices(tensors))
    try:
        fields: list[Any] = list(map(_fields, tensors))
    except Exception:  # a lazy or nested tensor has no shape, and a subclass may refuse anything
        fields = [[_field(each, name) for name in _FIELDS] for each in tensors]
    # A DTensor's mesh and placements.
    specs = () if _PLAIN.issuperset(types) else [_field(each, "_spec") for each in tensors]
    return types, fields, placed, specs


def _field(tensor: Tensor, name: str) -> object:
    try:
        return getattr(tensor, name, None)
    except Exception:
        return None


def _emulated_devices(tensors: Iterable[Tensor]) -> Iterable[str | None]:
    return map(_emulated_device, tensors) if devices.current.emulated else ()


def _emulated_device(tensor: Tensor) -> str | None:
    with suppress(Exception):
        return devices.current.device_of(tensor)
    return None
