"""Walks a model for every tensor that it holds, under the names that its author would use."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, Literal

import torch
from msgspec import Struct
from torch import Tensor, nn

from rig import devices
from rig.containers import find, instances
from rig.hooks.shards import Claims, Shard
from rig.sparse.layouts import is_sparse, layout_name
from rig.store.events import TensorInfo

Role = Literal["parameter", "buffer", "attribute", "other"]
TorchRecKind = Literal["sharded", "fused", "internal"]

TABLES = (nn.Embedding, nn.EmbeddingBag)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_former_parameters"}
_SCALARS = (int, float, str, type(None))
_READ_BY_HOOKS = ("layout", "dtype", "device", "requires_grad", "is_meta", "is_nested", "is_quantized")
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# By name, so that neither TorchRec nor FBGEMM is imported.
_TORCHREC_KINDS: dict[str, TorchRecKind | None] = {
    "torchrec.distributed.model_parallel.DistributedModelParallel": None,
    "torchrec.distributed.types.ShardedModule": "sharded",
    "torchrec.modules.fused_embedding_modules.FusedEmbeddingBagCollection": "fused",
    "torchrec.modules.fused_embedding_modules.FusedEmbeddingCollection": "fused",
    "fbgemm_gpu.split_table_batched_embeddings_ops_training.SplitTableBatchedEmbeddingBagsCodegen": "fused",
}


class NamedTensor(Struct):
    name: str
    tensor: Tensor
    role: Role
    module: nn.Module | None = None
    aliases: list[str] = []
    table: nn.Embedding | nn.EmbeddingBag | None = None  # the lookup whose weight this is
    model: int = 0
    shard: Shard | None = None

    @property
    def trainable(self) -> bool:
        if self.shard is not None:
            return self.shard.is_trainable(self.tensor)
        return self.tensor.requires_grad and _is_leaf(self.tensor)

    def describe(self, where: str | None = None) -> TensorInfo:
        lazy = nn.parameter.is_lazy(self.tensor) or self.tensor.is_nested
        return TensorInfo(
            name=self.name,
            role=self.role,
            shape=self.shard.box.shape if self.shard else () if lazy else tuple(self.tensor.shape),
            dtype=dtype_name(self.tensor),
            device=devices.current.device_of(self.tensor),
            layout=layout_name(self.tensor),
            trainable=self.trainable,
            aliases=tuple(self.aliases),
            sparse_table=self.table is not None and self.table.sparse,
            table=self.table is not None,
            max_norm=self.table is not None and self.table.max_norm is not None,
            model=self.model,
            where=where,
        )


class ModelTensors:
    """The modules and tensors under some roots. It keeps them alive, so a hook must not keep it."""

    def __init__(self, claims: Sequence[Claims] = ()) -> None:
        self._claims = claims
        self._claimed: dict[int, dict[str, Shard | None]] = {}  # by the id of a module, and the attribute's name
        self.modules: dict[int, tuple[str, nn.Module]] = {}
        self.tensors: dict[int, NamedTensor] = {}  # by id; further parts of one flat parameter, by their shards' ids
        self.unsupported: dict[str, str] = {}  # by name, the type of each tensor that cannot be described
        self.searched: set[int] = set()  # the ids of the modules whose attributes count
        self._model = 0
        self._attributes: list[tuple[str, nn.Module, Any]] = []

    def __iter__(self) -> Iterator[NamedTensor]:
        return iter(self.tensors.values())

    def add(self, root: nn.Module, prefix: str = "", model: int = 0) -> "ModelTensors":
        self._model = model
        self._add_module(root, prefix, registered=True)
        # Attributes come last: a tensor that is also registered, as an RNN's weights are, goes by that name.
        for name, module, value in self._attributes:
            for path, item in find(value, (Tensor, nn.Module), name):
                if isinstance(item, nn.Module):
                    self._add_module(item, f"{path}.", registered=False)
                elif id(item) not in self.tensors and self._accepts(path, item):
                    self._add_tensor(path, item, "attribute", module)
        self._attributes.clear()
        return self

    def _add_module(self, module: nn.Module, prefix: str, registered: bool) -> None:
        if id(module) in self.modules:
            return
        self.modules[id(module)] = (prefix.removesuffix("."), module)
        for claim in (claim for claims in self._claims for claim in claims(module)):
            self._claimed.setdefault(id(claim.module), {}).setdefault(claim.key, claim.shard)
        if torchrec_kind(module) is not None:
            for path, each in submodules(module, prefix):
                self.modules.setdefault(id(each), (path, each))
                self._add_claimed(each, f"{path}.", registered)
            return
        if (inner := wrapped_by(module)) is not None:
            self._add_module(inner, prefix, registered)
            return
        # A DataParallel replica keeps its parameters apart.
        parameters = vars(module).get("_former_parameters", module._parameters)
        stores: tuple[tuple[Role, dict[str, Any]], ...] = (("parameter", parameters), ("buffer", module._buffers))
        claimed = self._add_claimed(module, prefix, registered)
        for role, store in stores:
            for name, tensor in store.items():
                if tensor is not None and name not in claimed and self._accepts(prefix + name, tensor):
                    named = self._add_tensor(prefix + name, tensor, role if registered else "attribute", module)
                    if name == "weight" and isinstance(module, TABLES) and named.table is None:
                        named.table = module
        for name, child in module._modules.items():
            if child is not None:
                self._add_module(child, f"{prefix}{name}.", registered)
        self.searched.add(id(module))
        for name, value in vars(module).items():
            if may_hold_tensors(name, value) and name not in claimed:
                self._attributes.append((prefix + name, module, value))

    def _add_claimed(self, module: nn.Module, prefix: str, registered: bool) -> dict[str, Shard | None]:
        claimed = self._claimed.get(id(module), {})
        for name, shard in claimed.items():
            if shard is not None:
                self._add_shard(prefix + name, shard, "parameter" if registered else "attribute", module)
        return claimed

    def _accepts(self, name: str, tensor: Tensor) -> bool:
        if unsupported := _is_unsupported(tensor):
            self.unsupported[name] = type(tensor).__name__
        return not unsupported

    def _add_shard(self, name: str, shard: Shard, role: Role, module: nn.Module) -> None:
        """Tied parameters of a wrapper that flattens them must be claimed with one `Shard`."""
        if (tensor := shard.parameter()) is None:
            return
        first = self.tensors.get(key := id(tensor))
        if first is not None and first.shard is not shard and shard.box.flat:
            key = id(shard)
        named = self.tensors.setdefault(key, NamedTensor(name, tensor, role, module, model=self._model, shard=shard))
        if named.name != name:
            named.aliases.append(name)

    def _add_tensor(self, name: str, tensor: Tensor, role: Role, module: nn.Module) -> NamedTensor:
        named = self.tensors.setdefault(id(tensor), NamedTensor(name, tensor, role, module, model=self._model))
        if named.name != name:
            named.aliases.append(name)
        return named


def may_hold_tensors(name: str, value: object) -> bool:
    """Of a module's attribute."""
    return name not in _MODULE_INTERNALS and not isinstance(value, _SCALARS)


def submodules(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A module and all under it, registered or not. TorchRec overrides `named_modules` to hide some."""
    found, seen = [(prefix.removesuffix("."), root)], {id(root)}
    for path, module in found:
        yield path, module
        attributes = ((name, value) for name, value in vars(module).items() if name not in _MODULE_INTERNALS)
        for name, value in (*module._modules.items(), *attributes):
            for place, item in find(value, (nn.Module,), f"{path}.{name}".removeprefix(".")):
                if id(item) not in seen:
                    seen.add(id(item))
                    found.append((place, item))


def _is_unsupported(tensor: Tensor) -> bool:
    """Whether a subclass raises for properties that every tensor has, as ShardedTensor does."""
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
    """The module inside DataParallel, DDP, FSDP, `torch.compile` or TorchRec's wrapper; `None` for any other."""
    children = module._modules  # a TorchScript module's has no `get`
    if not children:
        return None
    for name in (
        ("module",) if isinstance(module, _WRAPPERS) else ("_orig_mod", "_dmp_wrapped_module", "_fsdp_wrapped_module")
    ):
        if name in children:
            return children[name]
    return None


def class_name(module: nn.Module) -> str:
    """The user's: FSDP wraps a module, or gives it a class of its own making."""
    if (inner := wrapped_by(module)) is not None:
        return class_name(inner)
    bases = type(module).__bases__
    made = len(bases) == 2 and hasattr(bases[0], "_get_fsdp_state") and bases[0].__module__.startswith("torch.")
    return (bases[1] if made else type(module)).__name__


def torchrec_kind(module: object) -> TorchRecKind | None:
    """Under such a module only claimed tensors are followed. The others are kernels' buffers and routing tables."""
    return _torchrec_kind(weakref.ref(type(module)))


def torchrec_kind_of_class(module_class: type) -> TorchRecKind | None:
    return _torchrec_kind(weakref.ref(module_class))


@lru_cache(256)
def _torchrec_kind(module_class: Callable[[], Any]) -> TorchRecKind | None:
    names = [f"{each.__module__}.{each.__qualname__}" for each in module_class().__mro__]
    if known := [name for name in names if name in _TORCHREC_KINDS]:
        return _TORCHREC_KINDS[known[0]]
    return "internal" if names[0].startswith("torchrec.distributed.") else None


def tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    return ((path, item) for path, item in find(value, (Tensor,), name) if not _is_unsupported(item))


def values_in(value: Any) -> list[Tensor]:
    """`tensors_in` without the names."""
    return [each for each in instances(value, (Tensor,)) if not _is_unsupported(each)]


def jagged_in(value: Any) -> Iterator[Tensor]:
    """The ids and lengths in TorchRec's batches, unless a pipeline has freed them."""
    kind = getattr(sys.modules.get("torchrec.sparse.jagged_tensor"), "KeyedJaggedTensor", None)
    for batch in instances(value, (kind,)) if kind else ():
        for each in (batch._values, batch._offsets if batch._lengths is None else batch._lengths):
            if type(each) is Tensor and each.untyped_storage().nbytes():
                yield each


def ids_of_parameters(owner: torch.optim.Optimizer | nn.Module) -> set[int]:
    groups = [{"params": owner.parameters()}] if isinstance(owner, nn.Module) else owner.param_groups
    return {id(each) for group in groups for each in group["params"]}


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def dtype_name(tensor: Tensor) -> str:
    return _name_of(tensor.dtype)


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_dense_values(tensor: Tensor) -> bool:
    return is_readable(tensor) and tensor.layout is torch.strided and tensor.numel() > 0


def is_readable(tensor: Tensor) -> bool:
    """False for a tensor with no plain data of its own: lazy, meta, nested, quantised, DTensor and the like."""
    kind = type(tensor)
    if kind is not Tensor and kind is not nn.Parameter:
        has_data = kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
        if not has_data or _is_unsupported(tensor):
            return False
    plain = not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return plain and (tensor.layout is torch.strided or is_sparse(tensor))


def may_be_sharded(parameter: Tensor) -> bool:
    return not is_readable(parameter) or hasattr(parameter, "_fsdp_flattened")


def keeps_statistics(module: nn.Module | None, name: str) -> bool:
    """Whether a buffer is one of torch's running estimates, which may differ between ranks and replicas."""
    if isinstance(module, nn.modules.batchnorm._NormBase | nn.utils.parametrizations._SpectralNorm):
        return True
    if isinstance(module, torch.jit.ScriptModule):  # it has lost its class, and kept `_NormBase`'s buffers
        return name.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")
    hooks = () if module is None else module._forward_pre_hooks.values()
    return name.endswith(("_u", "_v")) and any(type(hook).__name__ == "SpectralNorm" for hook in hooks)
