"""Copies a workload with its model and optimizers, so that running the copy leaves the original alone.

`copy.deepcopy` will not do: it shares closures, drops gradient hooks and an optimizer's own attributes, and fails on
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
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rig import virtual
from rig.hooks.model_tensors import is_readable, wrapped_by
from rig.sparse.layouts import parts
from rig.virtual import tags

LARGE = 1 << 20  # bytes from which memory is shared until it is written to
_SHARED = (type, types.ModuleType, types.CodeType, torch.dtype, torch.layout, functools._lru_cache_wrapper)
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_HOOKS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}


def duplicate(tensor: Tensor, *, lazily: bool = False) -> Tensor:
    """A detached copy on the same device. A large lazy one takes no memory until either is written to."""
    with virtual.suspended():
        tag, plain = tags.tag_of(tensor) if virtual.is_active() else None, tensor.detach()
        try:
            copy = torch._lazy_clone(plain) if lazily and is_large(plain) else plain.clone()
        except RuntimeError:  # memory that torch does not own, such as numpy's
            copy = plain.clone()
        return copy if tag is None else tags.stamp(copy, tag)


def is_large(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.nbytes >= LARGE


def gradient_hooks(tensors: Iterable[Tensor]) -> dict[int, tuple[str, Callable[..., Any]]]:
    """The user's hooks on these tensors, by handle, each with the method that registers it."""
    return {
        handle: (method, hook)
        for tensor in tensors
        for store, method in _HOOKS.items()
        for handle, hook in (getattr(tensor, store) or {}).items()
        if not getattr(getattr(hook, "func", hook), "__module__", "").startswith("rig.hooks")
    }


def communication_hooks(wrapper: DistributedDataParallel) -> list[Callable[..., Any]]:
    return [hook for hook, _ in wrapper._comm_hooks]


def left_reduction_open(module: nn.Module) -> bool:
    """Whether this is a DDP whose latest backward pass missed a parameter."""
    try:
        if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
            module._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


class Snapshot:
    """An object and all that it reaches, as they are now. It refers to the original tensors until `keep` is called."""

    def __init__(self, root: Any, without_hooks: Collection[int] = (), seeking: tuple[type, ...] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.wrappers: list[nn.Module] = []
        self.kinds: set[type] = set()
        self.found: list[Any] = []  # the originals of the types in `seeking`
        self._shared: list[Any] = []
        self._without_hooks, self._seeking = without_hooks, seeking
        file = io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"reducer_override": staticmethod(self._reduce)})
        with virtual.suspended():
            pickler(file, pickle.HIGHEST_PROTOCOL).dump(root)
        del pickler.reducer_override  # type: ignore[attr-defined]  # a class is freed late, and would keep the tensors
        self.structure = file.getvalue()

    def keep(self, changing: Collection[int]) -> None:
        """Copy the tensors, so that the originals may change. `changing` has the ids of those that are sure to."""
        with virtual.suspended():
            self.tensors = _each_once(self.tensors, lambda each: duplicate(each, lazily=id(each) not in changing))

    def open(
        self,
        stand_in: Callable[[type[nn.Module]], nn.Module],
        group: Any = None,
        dtype: torch.dtype | None = None,
        last: bool = False,
    ) -> Any:
        """A copy, with `stand_in(class)` for each wrapper and `group` for each process group.

        The `last` copy takes the snapshot's own tensors.
        """

        def copy(tensor: Tensor) -> Tensor:
            if dtype is None or not tensor.is_floating_point() or tensor.dtype.itemsize >= dtype.itemsize:
                return duplicate(tensor, lazily=True)
            tag = tags.tag_of(tensor) if virtual.is_active() else None
            return tensor.detach().to(dtype) if tag is None else tags.stamp(tensor.detach().to(dtype), tag)

        with virtual.suspended():
            tensors = self.tensors if last else _each_once(self.tensors, copy)
            sources = {"shared": self._shared.__getitem__, "tensor": tensors.__getitem__, "wrapper": stand_in}
            return _Unpickler(self.structure, {**sources, "group": lambda _: group}).load()

    @property
    def nbytes(self) -> int:
        with virtual.suspended():
            return sum(part.nbytes for tensor in self.tensors for part in parts(tensor))

    def _reduce(self, item: Any) -> Any:
        if item is _fetch:
            return NotImplemented
        self.kinds.add(type(item))
        if isinstance(item, self._seeking):
            self.found.append(item)
        if isinstance(item, _SHARED) or (isinstance(item, types.FunctionType) and not _has_state(item)):
            return self._share(item)
        if isinstance(item, Tensor):
            return self._reduce_tensor(item)
        if isinstance(item, nn.Module) and (inner := wrapped_by(item)) is not None:
            self.wrappers.append(item)
            state = vars(item) if isinstance(item, nn.DataParallel) else {"_modules": {"module": inner}}
            return _fetch, ("wrapper", type(item)), state, None, None, _set_attributes
        if isinstance(item, nn.Module | Optimizer):
            return _blank, (type(item),), vars(item), None, None, _set_attributes
        if isinstance(item, dist.ProcessGroup):
            return _fetch, ("group", None)
        if isinstance(item, numpy.ndarray) and item.nbytes >= LARGE:  # a data set; writing to it raises
            view = item.view()
            view.flags.writeable = False
            return self._share(view)
        if isinstance(item, types.BuiltinFunctionType) and isinstance(item.__self__, types.ModuleType | type | None):
            return self._share(item)
        return _reduce_plumbing(item)

    def _share(self, item: Any) -> Any:
        self._shared.append(item)
        return _fetch, ("shared", len(self._shared) - 1)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if not is_readable(tensor):
            raise TypeError(f"cannot copy a {type(tensor).__name__}")
        self.tensors.append(tensor)
        trained = tensor.is_leaf and tensor.requires_grad
        hooks = [hook for handle, hook in gradient_hooks([tensor]).items() if handle not in self._without_hooks]
        state = (vars(tensor), tensor.grad if trained else None, hooks if trained else [])
        return _tensor, (_Data(len(self.tensors) - 1), type(tensor), trained), state, None, None, _finish_tensor


class _Data(int):
    def __reduce__(self) -> Any:
        return _fetch, ("tensor", int(self))


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, sources: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._fetch = lambda source, key: sources[source](key)

    def find_class(self, module: str, name: str) -> Any:
        return self._fetch if (module, name) == (__name__, "_fetch") else super().find_class(module, name)


def _fetch(source: str, key: Any) -> Any:
    """A name in the stream, to which `_Unpickler` gives its meaning."""
    raise NotImplementedError


def _each_once(tensors: list[Tensor], copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Copies, in which tensors that were tied through `.data` are tied again."""
    made: dict[Any, Tensor] = {}
    copies = []
    for tensor in tensors:
        key: Any = id(tensor)
        if tensor.layout is torch.strided:
            key = (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride())
        copies.append(made[key].detach() if key in made else made.setdefault(key, copy(tensor)))
    return copies


def _reduce_plumbing(item: Any) -> Any:
    """What pickle refuses, or would find by name."""
    if isinstance(item, types.FunctionType):
        state = {"__defaults__": item.__defaults__, "__kwdefaults__": item.__kwdefaults__, **vars(item)}
        return _function, (item.__code__, _home_of(item), item.__closure__), state, None, None, _set_each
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
        return _sink, ("w" if isinstance(item, io.TextIOWrapper) else "wb",)
    return NotImplemented


def _home_of(function: types.FunctionType) -> Any:
    """A function without state that has the same globals, and so carries them by reference."""
    return types.FunctionType(_fetch.__code__, function.__globals__)


def _has_state(function: types.FunctionType) -> bool:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return bool(function.__closure__) or any(isinstance(value, Tensor | nn.Module | Optimizer) for value in defaults)


def _function(code: types.CodeType, home: types.FunctionType, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, home.__globals__, closure=closure)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _sink(mode: str) -> Any:
    return Path(os.devnull).open(mode)


def _set_attributes(item: Any, state: dict[str, Any]) -> None:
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
