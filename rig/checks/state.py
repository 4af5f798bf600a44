"""Stores the checks' state as data, so that judging can go on in another process.

It is not a pickle: loading calls nothing that the file names. It makes containers and arrays, and sets the attributes
of classes from modules that the caller has loaded.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import chain
from types import ModuleType, NoneType
from typing import Any, cast

import msgspec
import numpy as np

_PLAIN = {NoneType, bool, int, float, str, bytes}
_CONTAINERS: dict[str, Any] = {
    each.__name__: each for each in (list, tuple, set, frozenset, deque, dict, defaultdict, Counter, OrderedDict)
}
_FACTORIES = _CONTAINERS | {"int": int, "float": float, "": None}


class CannotStore(Exception):
    pass


class Codec:
    def __init__(self, modules: Iterable[ModuleType], shared: Mapping[str, object]) -> None:
        """`shared` has the objects that the state refers to, and that are not part of it."""
        self._shared = shared
        self._classes: dict[str, Any] = {
            f"{module.__name__}:{name}": each
            for module in modules
            for name, each in vars(module).items()
            if isinstance(each, type) and each.__module__ == module.__name__
        }

    def encode(self, state: object) -> bytes:
        numbers = {id(each): number for number, each in enumerate(self._shared.values())}
        names = {each: name for name, each in self._classes.items()}
        factories = {each: name for name, each in _FACTORIES.items()}
        unfinished: set[int] = set()

        def node(value: Any) -> Any:
            if (kind := type(value)) in _PLAIN:
                return value
            if (number := numbers.get(id(value))) is not None:
                if id(value) in unfinished:
                    raise CannotStore(f"it holds a {kind.__name__} that contains itself")
                return [number]
            numbers[id(value)] = len(numbers)
            if kind in names and isinstance(value, msgspec.Struct):
                return [names[kind], msgspec.msgpack.encode(value)]
            if kind in names and cast(object, kind.__new__) is object.__new__ and not hasattr(kind, "__slots__"):
                return [names[kind], {name: node(each) for name, each in vars(value).items()}]
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
                return ["array", value.dtype.str, value.shape, value.tobytes(), kind is np.ndarray]
            if _CONTAINERS.get(kind.__name__) is not kind or getattr(value, "default_factory", None) not in factories:
                raise CannotStore(f"it holds a {kind.__name__} that is not plain data")
            extra = factories[value.default_factory] if kind is defaultdict else getattr(value, "maxlen", None)
            items = chain.from_iterable(value.items()) if isinstance(value, dict) else value
            unfinished.add(id(value))
            nodes = [each if type(each) in _PLAIN else node(each) for each in items]
            unfinished.remove(id(value))
            return [kind.__name__, extra, nodes]

        try:
            return msgspec.msgpack.encode(node(state))
        except (OverflowError, RecursionError, UnicodeError, TypeError) as error:
            raise CannotStore(str(error)) from None

    def decode(self, content: bytes) -> Any:
        """It may raise anything for a content that `encode` did not make."""
        made: list[Any] = list(self._shared.values())

        def value(node: Any) -> Any:
            if type(node) is not list:
                return node
            if len(node) == 1:
                return made[node[0]]
            number, (name, first, *rest) = len(made), node
            made.append(None)
            if name == "array":
                array = np.frombuffer(rest[1], first).reshape(rest[0]).copy()
                made[number] = array if rest[2] else array[()]
            elif isinstance(first, bytes):
                made[number] = msgspec.msgpack.decode(first, type=self._classes[name])
            elif isinstance(first, dict):
                made[number] = object.__new__(self._classes[name])
                vars(made[number]).update({key: value(each) for key, each in first.items()})
            else:
                made[number] = _container(_CONTAINERS[name], first, [value(each) for each in rest[0]])
            return made[number]

        return value(msgspec.msgpack.decode(content))


def _container(kind: Any, extra: Any, items: list[Any]) -> Any:
    if not issubclass(kind, dict):
        return deque(items, extra) if kind is deque else kind(items)
    pairs = dict(zip(items[::2], items[1::2], strict=True))
    return defaultdict(_FACTORIES[extra], pairs) if kind is defaultdict else kind(pairs)
