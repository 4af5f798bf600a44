"""Changes to torch that are undone on exit, and that reach names imported before or during the emulation."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from rig.virtual.errors import UnsupportedTorch

_ABSENT = object()
_TARGET = "the target"
_INSTALLED = (sys.prefix, sys.base_prefix)


class Patches(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._classes: list[tuple[str, type, type]] = []

    def set(self, owner: Any, name: str, value: Any, *, create: bool = False) -> None:
        """Bind an attribute. With ``create``, builds of torch that lack it are fine."""
        if not create:
            require(owner, name)
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def replace(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Make a function run ``replacement``, under every name that it has."""
        function = require(owner, name)
        if isinstance(function, types.FunctionType):
            self._redirect(function, replacement)
        else:
            self.set(owner, name, replacement)

    def replace_present(self, owner: Any, replacements: Mapping[str, Callable[..., Any]]) -> None:
        """``replace`` for public functions that only some versions of torch have."""
        for name, replacement in replacements.items():
            if hasattr(owner, name):
                self.replace(owner, name, replacement)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make a function or method run ``wrapper(original, *args, **kwargs)``."""
        function = require(owner, name)
        original = _copy(function) if isinstance(function, types.FunctionType) else function

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.replace(owner, name, wrapped)

    def replace_class(self, owner: Any, name: str, stand_in: type) -> None:
        self._classes.append((name, require(owner, name), stand_in))
        self.set(owner, name, stand_in)

    def rebind_imported_classes(self) -> None:
        """Follow ``from torch.cuda import FloatTensor`` into other modules, now and in reverse on exit."""
        _rebind(self._classes)
        self.callback(_rebind, [(name, new, old) for name, old, new in self._classes])

    def _redirect(self, function: types.FunctionType, target: Callable[..., Any]) -> None:
        # Rebinding the name would miss `from torch.cuda import is_available`; new code in the same object does not.
        if "__wrapped__" not in vars(function):
            self.set(function, "__wrapped__", _copy(function), create=True)  # for inspect.signature and getsource
        self.callback(setattr, function, "__code__", function.__code__)
        code = _trampoline(len(function.__code__.co_freevars))
        constants = tuple(target if each == _TARGET else each for each in code.co_consts)
        function.__code__ = code.replace(co_consts=constants)


def require(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        where = getattr(owner, "__name__", owner)
        raise UnsupportedTorch(f"virtual GPUs need {where}.{name}, which torch {torch.__version__} lacks") from None


def _copy(function: types.FunctionType) -> types.FunctionType:
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__annotations__ = function.__annotations__
    return twin


@functools.cache
def _trampoline(cells: int) -> types.CodeType:
    """Code that calls the constant ``_TARGET``. Python only lets a function take code with as many closure cells."""
    names = ", ".join(f"cell{i}" for i in range(cells))
    source = (
        f"def outer({names}):\n"
        "    def redirected(*args, **kwargs):\n"
        f"        {f'nonlocal {names}' if cells else 'pass'}\n"
        f"        target = {_TARGET!r}\n"
        "        return target(*args, **kwargs)\n"
        "    return redirected.__code__\n"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, "<virtual GPUs>", "exec"), scope)
    code: types.CodeType = scope["outer"](*range(cells))
    return code


def _rebind(classes: list[tuple[str, type, type]]) -> None:
    names = {name for name, _, _ in classes}
    replacements = {id(old): new for _, old, new in classes}
    for namespace in _foreign_namespaces():
        # Reading every value of every library would be slow, so aliases are followed only in the user's own files.
        installed = str(namespace.get("__file__") or sys.prefix).startswith(_INSTALLED)
        for name in namespace.keys() & names if installed else list(namespace):
            if new := replacements.get(id(namespace.get(name))):
                namespace[name] = new


def _foreign_namespaces() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names or name.startswith("rig.virtual"):
            continue
        if type(module) is types.ModuleType:  # looking into a lazy module would import it
            yield vars(module)
