"""Walks a model for every tensor that it holds, under the names that its author would use."""

from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rig import devices
from rig.hooks import torchrec
from rig.sparse.layouts import is_sparse, layout_name
from rig.store.events import TensorInfo

Role = Literal["parameter", "buffer", "attribute", "other"]

TABLES = (nn.Embedding, nn.EmbeddingBag)
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_former_parameters"}
_SCALARS = (int, float, str, type(None))
_WRAPPERS = (nn.DataParallel, DistributedDataParallel)
_READ_BY_HOOKS = ("layout", "dtype", "device", "requires_grad", "is_meta", "is_nested", "is_quantized")
_DEEPEST = 4
_LONGEST = 1024  # items looked at in one container, which may be a whole vocabulary


@dataclass
class NamedTensor:
    name: str
    tensor: Tensor
    role: Role
    module: nn.Module | None = None
    aliases: list[str] = field(default_factory=list)
    table: nn.Embedding | nn.EmbeddingBag | None = None  # the lookup whose weight this is
    model: int = 0

    @property
    def trainable(self) -> bool:
        return self.tensor.requires_grad and _is_leaf(self.tensor)

    def describe(self, where: str | None = None) -> TensorInfo:
        lazy = nn.parameter.is_lazy(self.tensor) or self.tensor.is_nested
        return TensorInfo(
            name=self.name,
            role=self.role,
            shape=() if lazy else tuple(self.tensor.shape),
            dtype=dtype_name(self.tensor),
            device=devices.current.device_of(self.tensor),
            layout=layout_name(self.tensor),
            trainable=self.trainable,
            aliases=tuple(self.aliases),
            sparse_table=self.table is not None and self.table.sparse,
            max_norm=self.table is not None and self.table.max_norm is not None,
            model=self.model,
            where=where,
        )


class ModelTensors:
    """The modules and tensors under some roots. It holds them strongly, so a hook drops it before it returns."""

    def __init__(self) -> None:
        self.modules: dict[int, tuple[str, nn.Module]] = {}
        self.tensors: dict[int, NamedTensor] = {}
        self.refusing: dict[str, str] = {}  # the tensors that are left out since they cannot be described, by type
        self._model = 0
        self._loose: list[tuple[str, nn.Module, Any]] = []

    def __iter__(self) -> Iterator[NamedTensor]:
        return iter(self.tensors.values())

    def add(self, root: nn.Module, prefix: str = "", model: int = 0) -> "ModelTensors":
        self._model = model
        self._add_module(root, prefix, registered=True)
        # Attributes come last: a tensor that is also registered, as an RNN's weights are, goes by that name.
        for name, module, value in self._loose:
            for path, item in contents(value, name):
                if isinstance(item, nn.Module):
                    self._add_module(item, f"{path}.", registered=False)
                elif id(item) not in self.tensors and self._admits(path, item):
                    self._add_tensor(path, item, "attribute", module)
        self._loose.clear()
        return self

    def _add_module(self, module: nn.Module, prefix: str, registered: bool) -> None:
        if id(module) in self.modules:
            return
        self.modules[id(module)] = (prefix.removesuffix("."), module)
        if torchrec.kind_of(module) is not None:
            for path, each in submodules(module, prefix):
                self.modules.setdefault(id(each), (path, each))
            return
        if (inner := wrapped_by(module)) is not None:
            self._add_module(inner, prefix, registered)
            return
        # A DataParallel replica keeps its parameters apart.
        parameters = vars(module).get("_former_parameters", module._parameters)
        stores: tuple[tuple[Role, dict[str, Any]], ...] = (("parameter", parameters), ("buffer", module._buffers))
        for role, store in stores:
            for name, tensor in store.items():
                if tensor is not None and self._admits(prefix + name, tensor):
                    named = self._add_tensor(prefix + name, tensor, role if registered else "attribute", module)
                    if name == "weight" and isinstance(module, TABLES) and named.table is None:
                        named.table = module
        for name, child in module._modules.items():
            if child is not None:
                self._add_module(child, f"{prefix}{name}.", registered)
        for name, value in vars(module).items():
            if name not in _BOOKKEEPING and not isinstance(value, _SCALARS):
                self._loose.append((prefix + name, module, value))

    def _admits(self, name: str, tensor: Tensor) -> bool:
        if refuses := _refuses(tensor):
            self.refusing[name] = type(tensor).__name__
        return not refuses

    def _add_tensor(self, name: str, tensor: Tensor, role: Role, module: nn.Module) -> NamedTensor:
        named = self.tensors.setdefault(id(tensor), NamedTensor(name, tensor, role, module, model=self._model))
        if named.name != name:
            named.aliases.append(name)
        return named


def submodules(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A module and all under it, registered or not. TorchRec overrides `named_modules` to hide some."""
    found, seen = [(prefix.removesuffix("."), root)], {id(root)}
    for path, module in found:
        yield path, module
        attributes = ((name, value) for name, value in vars(module).items() if name not in _BOOKKEEPING)
        for name, value in (*module._modules.items(), *attributes):
            for place, item in contents(value, f"{path}.{name}".removeprefix(".")):
                if isinstance(item, nn.Module) and id(item) not in seen:
                    seen.add(id(item))
                    found.append((place, item))


def _refuses(tensor: Tensor) -> bool:
    """Whether a subclass raises when asked what any tensor can tell, as ShardedTensor does."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter or nn.parameter.is_lazy(tensor):
        return False
    try:
        for name in _READ_BY_HOOKS:
            getattr(tensor, name)
        _ = tensor.is_nested or tensor.shape, tensor.grad_fn, _is_leaf(tensor) and tensor.grad
        if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:  # the hooks would read its values
            tensor.detach()
    except Exception:
        return True
    return False


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view that was changed in place, as a replica's weight is by max_norm
        return False


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside DataParallel, DDP, `torch.compile` or TorchRec's wrapper; `None` if this is no wrapper."""
    children = module._modules  # a TorchScript module's has no `get`
    for name in ("module",) if isinstance(module, _WRAPPERS) else ("_orig_mod", "_dmp_wrapped_module"):
        if name in children:
            return children[name]
    return None


def contents(value: Any, name: str, depth: int = _DEEPEST) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """The tensors and modules in a value and its plain containers, each with the expression that reaches it."""
    if isinstance(value, Tensor | nn.Module):
        yield name, value
    elif depth == 0:
        return
    elif isinstance(value, list | tuple):
        for index, item in enumerate(islice(value, _LONGEST)):
            yield from contents(item, f"{name}[{index}]", depth - 1)
    elif isinstance(value, dict):
        for key, item in islice(value.items(), _LONGEST):
            if not isinstance(item, int | float | str):
                # The repr of an object can hold its address, which differs by rank.
                label = repr(key) if isinstance(key, str | int | tuple) else type(key).__name__
                yield from contents(item, f"{name}[{label}]", depth - 1)
    elif isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        for key, item in getattr(value, "__dict__", {}).items():
            yield from contents(item, f"{name}.{key}", depth - 1)


def tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    return ((path, item) for path, item in contents(value, name) if isinstance(item, Tensor) and not _refuses(item))


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_readable(tensor: Tensor) -> bool:
    """False for a tensor with no plain data of its own: lazy, meta, nested, quantised, DTensor and the like."""
    kind = type(tensor)
    if kind is not Tensor and kind is not nn.Parameter:
        has_data = kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
        if not has_data or _refuses(tensor):
            return False
    plain = not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return plain and (tensor.layout is torch.strided or is_sparse(tensor))


def keeps_statistics(module: nn.Module | None, name: str) -> bool:
    """Whether a buffer is one of torch's running estimates, which each rank and replica has for itself by design."""
    if isinstance(module, nn.modules.batchnorm._NormBase | nn.utils.parametrizations._SpectralNorm):
        return True
    if isinstance(module, torch.jit.ScriptModule):  # it has lost its class, and kept `_NormBase`'s buffers
        return name.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")
    hooks = () if module is None else module._forward_pre_hooks.values()
    return name.endswith(("_u", "_v")) and any(type(hook).__name__ == "SpectralNorm" for hook in hooks)
