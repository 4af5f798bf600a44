"""Copies a workload with its model and optimizers, so that running the copy does not change the original.

`copy.deepcopy` does not fit: it shares closures, drops gradient hooks and an optimizer's own attributes, and fails on
CSR and on computed tensors.
"""

import functools
import io
import os
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rig import devices
from rig.hooks.model_tensors import is_readable, wrapped_by
from rig.sparse.layouts import parts

_LARGE = 1 << 20  # bytes; from this size, copies share their memory until it is written to
_SHARED = (type, types.ModuleType, types.CodeType, torch.dtype, torch.layout, functools._lru_cache_wrapper)
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_HOOKS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}


def duplicate(tensor: Tensor, *, lazily: bool = False) -> Tensor:
    """A detached copy on the same device. A large lazy copy takes no memory until either tensor is written to."""
    with devices.current.suspended():
        plain = tensor.detach()
        lazily = lazily and plain.layout is torch.strided and plain.nbytes >= _LARGE
        try:
            copy = torch._lazy_clone(plain) if lazily else plain.clone()
        except RuntimeError:  # memory that torch does not own, such as numpy's
            copy = plain.clone()
        return devices.current.place_like(copy, tensor)


def gradient_hooks(tensors: Iterable[Tensor]) -> dict[int, tuple[str, Callable[..., Any]]]:
    """The user's hooks on these tensors, by handle, each with the method that registers it."""
    return {
        handle: (method, hook)
        for tensor in tensors
        for store, method in _HOOKS.items()
        for handle, hook in (getattr(tensor, store) or {}).items()
        if not getattr(getattr(hook, "func", hook), "__module__", "").startswith("rig.hooks")
    }


class Snapshot:
    """The current state of an object graph. It refers to the original tensors until `copy_tensors` is called."""

    def __init__(self, root: Any, without_hooks: Collection[int] = (), find: tuple[type, ...] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.wrappers: list[nn.Module] = []
        self._types: set[type] = set()
        self.found: list[Any] = []  # the originals of the types in `find`
        self._shared: list[Any] = []
        self._without_hooks, self._find = without_hooks, find
        file = io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"reducer_override": staticmethod(self._reduce)})
        with devices.current.suspended():
            pickler(file, pickle.HIGHEST_PROTOCOL).dump(root)
        del pickler.reducer_override  # type: ignore[attr-defined]  # a class is freed late, and would keep the tensors
        self.structure = file.getvalue()
        self.ddp_wrappers = [each for each in self.wrappers if isinstance(each, DistributedDataParallel)]

    def copy_tensors(self, changing: Collection[int]) -> None:
        """Copy the tensors, so that the originals may change. `changing` has the ids of those that certainly will."""
        with devices.current.suspended():
            self.tensors = _copy_with_ties(self.tensors, lambda each: duplicate(each, lazily=id(each) not in changing))

    def restore(
        self, stub: Callable[[type], nn.Module], group: Any = None, dtype: torch.dtype | None = None, last: bool = False
    ) -> Any:
        """A copy, with `stub(class)` for each wrapper and `group` for each process group.

        The `last` copy takes the snapshot's own tensors.
        """

        def copy(tensor: Tensor) -> Tensor:
            if dtype is None or not tensor.is_floating_point() or tensor.dtype.itemsize >= dtype.itemsize:
                return duplicate(tensor, lazily=True)
            return devices.current.place_like(tensor.detach().to(dtype), tensor)

        with devices.current.suspended():
            tensors = self.tensors if last else _copy_with_ties(self.tensors, copy)
            sources = {"shared": self._shared.__getitem__, "tensor": tensors.__getitem__, "wrapper": stub}
            return _Unpickler(self.structure, {**sources, "group": lambda _: group}).load()

    def contains(self, kinds: type | tuple[type, ...]) -> bool:
        return any(issubclass(each, kinds) for each in self._types)

    @property
    def nbytes(self) -> int:
        with devices.current.suspended():
            return sum(part.nbytes for tensor in self.tensors for part in parts(tensor))

    def _reduce(self, item: Any) -> Any:
        if item is _fetch:
            return NotImplemented
        self._types.add(type(item))
        if isinstance(item, self._find):
            self.found.append(item)
        if isinstance(item, _SHARED) or (isinstance(item, types.FunctionType) and not _has_state(item)):
            return self._share(item).__reduce__()
        if isinstance(item, types.FunctionType):  # the copy has its own closure and defaults, and shares the globals
            state = {"__defaults__": item.__defaults__, "__kwdefaults__": item.__kwdefaults__, **vars(item)}
            arguments = item.__code__, self._share(item.__globals__), None, None, item.__closure__
            return types.FunctionType, arguments, state, None, None, _set_each
        if isinstance(item, Tensor):
            return self._reduce_tensor(item)
        if isinstance(item, nn.Module) and (inner := wrapped_by(item)) is not None:
            self.wrappers.append(item)
            state = vars(item) if isinstance(item, nn.DataParallel) else {"_modules": {"module": inner}}
            return _fetch, ("wrapper", type(item)), state, None, None, set_attributes
        if isinstance(item, nn.Module | Optimizer):
            return object.__new__, (type(item),), vars(item), None, None, set_attributes
        if isinstance(item, dist.ProcessGroup):
            return _fetch, ("group", None)
        if isinstance(item, numpy.ndarray) and item.nbytes >= _LARGE:  # a data set; writing to it raises
            view = item.view()
            view.flags.writeable = False
            return self._share(view).__reduce__()
        if isinstance(item, types.BuiltinFunctionType) and isinstance(item.__self__, types.ModuleType | type | None):
            return self._share(item).__reduce__()
        return _reduce_unpicklable(item)

    def _share(self, item: Any) -> "_Reference":
        self._shared.append(item)
        return _Reference(("shared", len(self._shared) - 1))

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if not is_readable(tensor):
            raise TypeError(f"cannot copy a {type(tensor).__name__}")
        return self._reduce_as(tensor, tensor, type(tensor), vars(tensor), tensor.is_leaf and tensor.requires_grad)

    def _reduce_as(self, tensor: Tensor, values: Tensor, kind: type, attributes: dict[str, Any], trained: bool) -> Any:
        """The copy has the gradient and the hooks of `tensor`."""
        data = _Reference(("tensor", len(self.tensors)))
        self.tensors.append(values)
        hooks = [hook for handle, hook in gradient_hooks([tensor]).items() if handle not in self._without_hooks]
        state = (attributes, tensor.grad if trained else None, hooks if trained else [])
        return _tensor, (data, kind, trained), state, None, None, _finish_tensor


class _Reference(tuple[str, int]):
    """Unpickles as the item of that source and index, so the item itself is not pickled."""

    def __reduce__(self) -> Any:
        return _fetch, tuple(self)


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, sources: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._fetch = lambda source, key: sources[source](key)

    def find_class(self, module: str, name: str) -> Any:
        return self._fetch if (module, name) == (__name__, "_fetch") else super().find_class(module, name)


def _fetch(source: str, key: Any) -> Any:
    """A placeholder in the pickle stream, which `_Unpickler` replaces."""
    raise NotImplementedError


def _copy_with_ties(tensors: list[Tensor], copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Tensors that share their memory through `.data` also share it in the copy."""
    made: dict[Any, Tensor] = {}
    copies = []
    for tensor in tensors:
        is_dense = tensor.layout is torch.strided
        memory = (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.stride()) if is_dense else id(tensor)
        key = memory, tensor.shape, tensor.dtype
        copies.append(made[key].detach() if key in made else made.setdefault(key, copy(tensor)))
    return copies


def _reduce_unpicklable(item: Any) -> Any:
    """Other objects that pickle refuses, or would look up by name instead of copying."""
    if isinstance(item, types.CellType):
        try:
            return types.CellType, (), {"cell_contents": item.cell_contents}, None, None, _set_each
        except ValueError:  # not yet assigned
            return types.CellType, ()
    if isinstance(item, types.MethodType):
        return types.MethodType, (item.__func__, item.__self__)
    if isinstance(item, weakref.ref) and (target := item()) is not None:
        return weakref.ref, (target,)
    if type(item) in _LOCKS:
        return _LOCKS[type(item)], ()
    if isinstance(item, io.TextIOWrapper | io.BufferedWriter) and item.writable():  # a log
        return open, (os.devnull, "w" if isinstance(item, io.TextIOWrapper) else "wb")
    return NotImplemented


def _has_state(function: types.FunctionType) -> bool:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return bool(function.__closure__) or any(isinstance(value, Tensor | nn.Module | Optimizer) for value in defaults)


def set_attributes(item: Any, state: dict[str, Any]) -> None:
    vars(item).update(state)


def _set_each(item: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(item, name, value)


def _tensor(data: Tensor, kind: type[Tensor], trained: bool) -> Tensor:
    return data.requires_grad_(trained) if kind is Tensor else Tensor._make_subclass(kind, data, trained)


def _finish_tensor(tensor: Tensor, state: tuple[dict[str, Any], Tensor | None, list[tuple[str, Any]]]) -> None:
    attributes, gradient, hooks = state
    vars(tensor).update(attributes)
    if gradient is not None:
        tensor.grad = gradient
    for method, hook in hooks:
        getattr(tensor, method)(hook)
