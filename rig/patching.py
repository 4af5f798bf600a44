"""Replacing attributes for a while, under every name that they were imported by, without showing in tracebacks."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_HIDDEN = (__file__, *(str(Path(__file__).parent / part) for part in ("hooks", "rank/script")))
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOT_REBOUND = {"torch", "rig", *sys.stdlib_module_names}  # they compare their own functions by identity
_TRAMPOLINE = """
def enclosing({cells}):
    def trampoline({parameters}):
        {keep_cells}
        try:
            return {target}({arguments})
        except BaseException as _error:
            _error.__traceback__ = _error.__traceback__.tb_next
            raise
    return trampoline.__code__
"""


class _Patch:
    """A Python function with new code, and the replacements that its calls go through, the latest first."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self._original = function, _copy(function)
        self._global = f"_rig_target_{id(function)}"  # it stays, since another thread may be about to read it
        self._trampoline = _trampoline(function.__code__, self._global)
        self._layers: dict[object, tuple[Callable[..., Any], list[CellType]]] = {}

    def add(self, stack: ExitStack, value: Callable[..., Any]) -> None:
        self._layers[key := object()] = value, _cells(value, self._function)
        stack.callback(self._link)
        stack.callback(self._layers.pop, key)
        self._link()

    def _link(self) -> None:
        below: Callable[..., Any] = self._original
        for value, cells in self._layers.values():
            for cell in cells:
                cell.cell_contents = below
            below = value
        self._function.__globals__[self._global] = below
        self._function.__code__ = self._trampoline if self._layers else self._original.__code__
        if not self._layers:
            del _patches[self._function]


_patches: dict[FunctionType, _Patch] = {}


def redirect(stack: ExitStack, function: FunctionType, value: Callable[..., Any]) -> None:
    """Until `stack` closes, every reference to `function` runs `value`, except those in `value`'s own closure."""
    if function not in _patches:
        _patches[function] = _Patch(function)
    _patches[function].add(stack, value)


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Until `stack` closes, `value` stands for `owner.name`, however and whenever that was imported.

    A Python function that `value` has in its closure is redirected. Any other function of a module, such as a builtin,
    is rebound there and in the globals of the modules that imported it.
    """
    old = vars(owner).get(name)
    if isinstance(old, FunctionType) and not old.__code__.co_flags & _RESUMABLE and _cells(value, old):
        redirect(stack, old, value)
        return
    if isinstance(owner, ModuleType) and inspect.isroutine(old) and isinstance(value, FunctionType):
        value = _revocable(stack, old, value)
        _rebind(old, value)
        stack.callback(_rebind, value, old)
    if name in vars(owner):
        stack.callback(setattr, owner, name, old)
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)


def forget_own_frames(error: BaseException) -> None:
    """Take the wrappers that an exception has just passed out of its traceback. A bare `raise` adds none back."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(_HIDDEN):
        trace = trace.tb_next
    error.__traceback__ = trace


def _cells(value: Any, content: object) -> list[CellType]:
    found = []
    for cell in getattr(value, "__closure__", None) or ():
        with suppress(ValueError):  # not yet assigned
            if cell.cell_contents is content:
                found.append(cell)
    return found


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(vars(function))
    return copy


def _trampoline(code: CodeType, target: str) -> CodeType:
    """Code that passes its arguments to the global `target`, and can take the place of `code`.

    Python wants as many closure cells. Dynamo caches a function's parameters, and decides by its file whether to trace
    it. TorchScript finds the source by file and line.
    """
    names, star, double_star = inspect.getargs(code)
    positional, keywords = names[: code.co_argcount], names[code.co_argcount :]
    rest, other_keywords = [f"*{star}"] if star else [], [f"**{double_star}"] if double_star else []
    parameters = [*positional, *(rest or (["*"] if keywords else [])), *keywords, *other_keywords]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    cells = ", ".join(code.co_freevars)
    source = _TRAMPOLINE.format(
        cells=cells,
        keep_cells=f"nonlocal {cells}" if cells else "",
        parameters=", ".join(parameters),
        target=target,
        arguments=", ".join([*positional, *rest, *(f"{each}={each}" for each in keywords), *other_keywords]),
    )
    scope: dict[str, Any] = {}
    exec(compile(source, code.co_filename, "exec"), scope)
    made: CodeType = scope["enclosing"](*code.co_freevars)
    return made.replace(co_name=code.co_name, co_qualname=code.co_qualname, co_firstlineno=code.co_firstlineno)


def _revocable(stack: ExitStack, old: Callable[..., Any], new: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that is taken now and kept must lead to `old` again once `stack` has closed."""
    current = [new]
    stack.callback(current.__setitem__, 0, old)

    @wraps(new)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return current[0](*args, **kwargs)
        except BaseException as error:
            forget_own_frames(error)
            raise

    return call


def _rebind(old: object, new: object) -> None:
    for name, module in list(sys.modules.items()):
        # Looking into a lazy module would import it.
        if type(module) is ModuleType and name.partition(".")[0] not in _NOT_REBOUND:
            namespace = vars(module)
            if id(old) in map(id, namespace.values()):
                namespace.update({key: new for key, each in list(namespace.items()) if each is old})
