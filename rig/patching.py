"""Temporary changes to functions and attributes. They reach names that were imported earlier, and leave no frames in
tracebacks."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]

_HIDDEN = (__file__, *(str(Path(__file__).parent / part) for part in ("hooks", "rank")))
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


class Patches(ExitStack):
    """A set of changes, which are undone when it closes."""

    _batch: list[tuple[Any, Any]] | None = None

    def set(self, owner: Any, name: str, value: Any, *, create: bool = False) -> None:
        """Assign one attribute. Without `create`, it must exist already."""
        if name in vars(owner):
            undo = partial(setattr, owner, name, vars(owner)[name])
        else:
            undo = partial(delattr, owner, name)
            if not create:
                getattr(owner, name)
        setattr(owner, name, value)
        self.callback(undo)

    def rebind(self, module: ModuleType, **values: Any) -> None:
        """Assign attributes of a module, and the globals that other modules imported from it, except torch's own."""
        with self.batched() as pairs:
            for name, value in values.items():
                old = getattr(module, name)
                new = self._revocable(old, value) if isinstance(value, FunctionType) else value
                self.set(module, name, new)
                pairs[:] = [(first, new if latest is old else latest) for first, latest in pairs] + [(old, new)]

    @contextmanager
    def batched(self) -> Iterator[list[tuple[Any, Any]]]:
        """Search the other modules once for all that is rebound inside, since that takes as long as for one name."""
        if self._batch is not None:
            yield self._batch
            return
        pairs = self._batch = []
        try:
            yield pairs
        finally:
            self._batch = None
        _rebind_globals({id(old): new for old, new in pairs})
        self.callback(lambda: _rebind_globals({id(new): old for old, new in reversed(pairs)}))

    def decorate(self, owner: Any, name: str, decorator: Decorator) -> None:
        """Make calls of `owner.name` go to `decorator(original)`, however and whenever the function was imported.

        The decorator may be applied again when another patch of the same function begins or ends.
        """
        old = getattr(owner, name)
        inherited = isinstance(owner, type) and name not in vars(owner)
        if isinstance(old, FunctionType) and not inherited and not old.__code__.co_flags & _RESUMABLE:
            patch = _patched.get(old) or _PatchedFunction(old)
            self.callback(patch.remove, patch.add(decorator))
        elif isinstance(owner, ModuleType):
            self.rebind(owner, **{name: decorator(old)})
        else:
            self.set(owner, name, decorator(old))

    def wrap(self, owner: Any, name: str, wrapper: Function) -> None:
        """Make calls of `owner.name` go to `wrapper(original, *args, **kwargs)`."""
        self.decorate(owner, name, partial(_wrapped, wrapper))

    def replace(self, owner: Any, name: str, function: Function) -> None:
        """Make calls of `owner.name` go to `function`. It gets every argument, including those left at a default."""
        self.decorate(owner, name, lambda original: function)

    def after_import(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Call `patch` with a module once it is loaded, which may be now. It is not imported for this."""
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            sys.meta_path.insert(0, finder := _ImportWatcher(name, patch))
            self.callback(finder.stop)

    def _revocable(self, old: Function, new: Function) -> Function:
        """A caller may keep a reference to `new`, which must call `old` again once the patch has ended."""
        current = [new]
        self.callback(current.__setitem__, 0, old)
        return _wrapped(lambda _, /, *args, **kwargs: current[0](*args, **kwargs), new)


class _ImportWatcher:
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch, self._searching = name, patch, False

    def stop(self) -> None:
        self._name = ""
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _wrapped(self._execute, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute(self, original: Function, module: ModuleType) -> None:
        original(module)
        if module.__name__ == self._name:
            self._name = ""
            self._patch(module)


class _PatchedFunction:
    """The one patch of a Python function. It swaps the code object, which every reference to the function shares."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self._original = function, _copy(function)
        self._global = f"_rig_target_{id(function)}"
        self._decorators: dict[object, Decorator] = {}  # innermost first
        self._link()
        function.__code__ = _trampoline(function.__code__, self._global)
        _patched[function] = self

    def add(self, decorator: Decorator) -> object:
        self._decorators[key := object()] = decorator
        self._link()
        return key

    def remove(self, key: object) -> None:
        del self._decorators[key]
        self._link()
        if not self._decorators:
            self._function.__code__ = self._original.__code__
            self._function.__globals__[self._global] = self._function  # another thread may be about to read it
            del _patched[self._function]

    def _link(self) -> None:
        target: Function = self._original
        for decorator in self._decorators.values():
            target = decorator(target)
        self._function.__globals__[self._global] = target


_patched: dict[FunctionType, _PatchedFunction] = {}


def forget_own_frames(error: BaseException) -> None:
    """Take the wrappers that an exception has just passed out of its traceback. A bare `raise` adds none back."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(_HIDDEN):
        trace = trace.tb_next
    error.__traceback__ = trace


def _wrapped(wrapper: Function, original: Function) -> Function:
    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, *args, **kwargs)
        except BaseException as error:
            forget_own_frames(error)
            raise

    return call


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


def _rebind_globals(replacements: dict[int, Any]) -> None:
    """`replacements` maps the id of each old value to the new one."""
    for name, module in list(sys.modules.items()):
        # Looking into a lazy module would import it.
        if type(module) is ModuleType and name.partition(".")[0] not in _NOT_REBOUND:
            namespace = vars(module)
            if not replacements.keys().isdisjoint(map(id, namespace.values())):
                items = list(namespace.items())
                namespace.update({key: replacements[id(old)] for key, old in items if id(old) in replacements})
