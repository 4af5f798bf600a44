"""Names a script's modules and tensors in a way that does not depend on the world size."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rig.hooks.adapters import CLAIMS
from rig.hooks.model_tensors import class_name, torchrec_kind, wrapped_by
from rig.patching import Function, Patches
from rig.replay.activations import NAME
from rig.replay.script import fused
from rig.replay.script.local_tensor import LocalTensor, box_at
from rig.store.traces import Place


class Names:
    def __init__(self, patches: Patches) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.tensors: dict[str, LocalTensor] = {}
        """All parameters and buffers that can be read."""
        self.trained: list[str] = []
        self.unreadable: list[str] = []
        """For each trained tensor that cannot be read, a sentence that says so."""
        self._by_id: dict[int, list[str]] = {}  # the members of a flat parameter share a tensor
        self.on_optimizer: list[Callable[[], None]] = []
        for owner, method in ((nn.Module, "__init__"), (nn.Module, "__setstate__"), (Optimizer, "__init__")):
            patches.wrap(owner, method, self._register)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def of(self, tensors: Iterable[Tensor]) -> dict[str, LocalTensor]:
        return {name: self.tensors[name] for each in tensors for name in self._by_id.get(id(each), ())}

    def modules(self) -> list[nn.Module]:
        """DataParallel's replicas are left out."""
        alive = (each for ref in self._modules for each in [ref()] if each is not None)
        return [each for each in alive if not vars(each).get("_is_replica")]

    def models(self) -> list[nn.Module]:
        """The modules with parameters that are part of no other, except a wrapper."""
        alive = [each for each in self.modules() if wrapped_by(each) is None]
        inner = {id(child) for module in alive for child in module._modules.values()}
        return [each for each in alive if id(each) not in inner and any(True for _ in each.parameters())]

    def update(self, places: Mapping[str, Place] | None = None) -> None:
        """`places` are those of the tensors that the script shards by hand."""
        groups = (group for ref in self._optimizers if (each := ref()) for group in getattr(each, "param_groups", ()))
        trained = {id(tensor): tensor for group in groups for tensor in group["params"]}
        modules = self.modules()
        claimed = _claimed(modules)
        self.tensors, self._by_id, self.unreadable = {}, defaultdict(list), []
        seen = set[int]()
        for name, module in _named_modules(modules, claimed, trained):
            vars(module)[NAME] = name
            self.unreadable += (
                f"the tables of {name or 'the model'} cannot be read: {r}" for r in fused.unreadable(module)
            )
            for key, held in _own_tensors(module, claimed):
                flat = held.shard is not None and held.shard.box.flat
                if (identity := id(held.shard if flat else held.tensor)) not in seen:
                    seen.add(identity)
                    self._add(f"{name}.{key}".lstrip("."), held, id(held.tensor) in trained, places or {})
                seen.add(id(held.tensor))
        # TorchRec leaves the optimizers behind that the tables had before they were sharded.
        in_use = (each for each in trained.values() if id(each) in seen or not hasattr(each, "_in_backward_optimizers"))
        for index, tensor in enumerate(in_use):
            if id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                self._add(f"parameter#{index}", LocalTensor(tensor), True, places or {})
        self.trained = [name for name, each in self.tensors.items() if id(each.tensor) in trained or each.fused_rate]

    def _add(self, name: str, held: LocalTensor, trained: bool, places: Mapping[str, Place]) -> None:
        if not held.is_readable:
            is_in_use = trained and held.tensor.requires_grad and not held.tensor.is_meta
            self.unreadable += [f"the rig cannot read {name}, a {type(held.tensor).__name__}"] * is_in_use
            return
        if (place := places.get(name)) is not None:
            name, held = place.name, replace(held, box=held.box or box_at(place, held.shape))
        if name:
            self.tensors[name] = held
            self._by_id[id(held.tensor)].append(name)

    def _register(self, original: Function, new: Any, *args: Any, **kwargs: Any) -> None:
        original(new, *args, **kwargs)
        (self._modules if isinstance(new, nn.Module) else self._optimizers).append(weakref.ref(new))
        for listener in () if isinstance(new, nn.Module) else self.on_optimizer:
            listener()


# By the id of a module, and the attribute. None: a wrapper's own.
_Claimed = Mapping[int, Mapping[str, LocalTensor | None]]


def _claimed(modules: list[nn.Module]) -> _Claimed:
    found: dict[int, dict[str, LocalTensor | None]] = defaultdict(dict)
    for holder, table in (each for module in modules for each in fused.tables(module)):
        found[id(holder)]["weight"] = table
    for claim in (claim for claims in CLAIMS for module in modules for claim in claims(module)):
        tensor = None if claim.shard is None else claim.shard.parameter()
        held = None if claim.shard is None or tensor is None else LocalTensor(tensor, claim.shard.box, claim.shard)
        found[id(claim.module)].setdefault(claim.key, held)
    return dict(found)


def _own_tensors(module: nn.Module, claimed: _Claimed) -> Iterator[tuple[str, LocalTensor]]:
    own = claimed.get(id(module), {})
    yield from ((key, held) for key, held in own.items() if held is not None)
    for key, tensor in (*module._parameters.items(), *module._buffers.items()) if not torchrec_kind(module) else ():
        if key not in own and tensor is not None and not nn.parameter.is_lazy(tensor):
            yield key, LocalTensor(tensor)


def _named_modules(
    modules: list[nn.Module], claimed: _Claimed, trained: Mapping[int, Tensor]
) -> Iterator[tuple[str, nn.Module]]:
    """Models that are trained come first, so a copy that only one rank keeps changes none of their names."""

    def parameters(root: nn.Module) -> list[LocalTensor]:
        return [held for _, m in _walk(root, "", set()) for _, held in _own_tensors(m, claimed) if held.is_parameter]

    alive = [each for each in modules if wrapped_by(each) is None]
    inner = {id(_unwrapped(child)) for module in alive for child in module._modules.values() if child is not None}
    # TorchRec keeps its kernels in plain lists.
    outer = [each for each in alive if id(each) not in inner and torchrec_kind(each) != "internal"]
    roots = [(root, own) for root in outer if (own := parameters(root)) or torchrec_kind(root) == "sharded"]
    roots.sort(key=lambda root: not any(id(each.tensor) in trained or each.fused_rate for each in root[1]))
    classes, seen = Counter[str](), set[int]()
    for index, (root, _) in enumerate(roots):
        classes[kind := class_name(root)] += 1
        yield from _walk(root, "" if not index else kind if classes[kind] == 1 else f"{kind}#{classes[kind]}", seen)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module if (inner := wrapped_by(module)) is None else _unwrapped(inner)


def _walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield name, module
        for key, child in module._modules.items():
            if child is not None and torchrec_kind(child) != "internal":
                yield from _walk(_unwrapped(child), f"{name}.{key}".lstrip("."), seen)
