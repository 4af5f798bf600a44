"""Reads and rebuilds nested containers: lists, tuples, dicts, dataclasses and plain objects.

torch's pytree does not fit: it treats dataclasses, plain objects and subclasses of `dict` as leaves.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import islice
from types import ModuleType, NoneType, SimpleNamespace
from typing import Any

_MAX_DEPTH = 4
_MAX_ITEMS = 1024  # of one container, which may be a whole vocabulary
_SCALARS = frozenset({bool, int, float, str, NoneType})


def members(value: Any, any_object: bool = False) -> Iterable[tuple[Any, Any]] | None:
    """A container's items, each with its index, key or attribute name. `None` if the value is not a container.

    `any_object` also opens other mappings and objects. Use it only on data: reading them can run their own code.
    """
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping if any_object else dict):
        return value.items()
    if isinstance(value, type | ModuleType):
        return None
    if is_dataclass(value):
        return (field_values(value) | getattr(value, "__dict__", {})).items()
    is_data = any_object and hasattr(value, "__dict__") and (not callable(value) or hasattr(value, "to"))
    return vars(value).items() if is_data or isinstance(value, SimpleNamespace) else None


def field_values(instance: Any) -> dict[str, Any]:
    """A dataclass's fields. Unlike `dataclasses.asdict`, it copies nothing."""
    return {each.name: getattr(instance, each.name) for each in fields(instance) if hasattr(instance, each.name)}


def find(value: Any, kinds: tuple[type, ...], name: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """The instances of `kinds` in a value, each with the expression that reaches it, such as `name['ids'][0]`."""
    if isinstance(value, kinds):
        yield name, value
    elif depth:
        for key, item in islice(members(value) or (), _MAX_ITEMS):
            if not isinstance(item, int | float | str):
                # The repr of an object can contain its address, which differs by rank.
                label = repr(key) if isinstance(key, str | int | tuple) else type(key).__name__
                path = f"{name}[{label}]" if isinstance(value, list | tuple | dict) else f"{name}.{key}"
                yield from find(item, kinds, path, depth - 1)


def instances(value: Any, kinds: tuple[type, ...], depth: int = _MAX_DEPTH) -> list[Any]:
    """What `find` finds, without the expressions. A container of numbers, or of instances, takes no loop in Python."""
    if isinstance(value, kinds):
        return [value]
    if not depth:
        return []
    if type(value) is list or type(value) is tuple:
        items = value[:_MAX_ITEMS]
    elif type(value) is dict:
        items = list(islice(value.values(), _MAX_ITEMS))
    elif (pairs := members(value)) is None:
        return []
    else:
        items = [item for _, item in islice(pairs, _MAX_ITEMS)]
    if (types := set(map(type, items))) <= _SCALARS:
        return []
    if types.issubset(kinds):
        return list(items)
    return [each for item in items if type(item) not in _SCALARS for each in instances(item, kinds, depth - 1)]


def map_members(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container of the same kind, with `function` applied to each member. The original does not change."""
    old = dict(members(value, any_object=True) or ())
    new = {key: function(item) for key, item in old.items()}
    if isinstance(value, list | tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(list(new.values()))
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update(new)
        return mapping
    changed = {name: item for name, item in new.items() if item is not old[name]}
    clone = copy.copy(value) if changed else value
    for name, item in changed.items():
        object.__setattr__(clone, name, item)  # a dataclass may be frozen
    return clone


def is_instance(item: object, path: str) -> bool:
    """`path` is the dotted name of a class. Its module is not imported for this."""
    return _is_subclass(weakref.ref(type(item)), path)


@lru_cache(1024)
def _is_subclass(kind: Callable[[], Any], path: str) -> bool:
    """The cache holds each class weakly: that of a parametrized module keeps the module alive."""
    module, _, name = path.rpartition(".")
    return issubclass(kind(), getattr(sys.modules.get(module), name, ()))
