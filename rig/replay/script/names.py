"""Names a script's modules and tensors in a way that does not depend on the world size."""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rig.patching import Function, Patches
from rig.replay.activations import NAME

WRAPPERS = (DistributedDataParallel, nn.DataParallel)


class Names:
    def __init__(self, patches: Patches) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.tensors: dict[str, Tensor] = {}
        """All parameters and buffers."""
        self.trained: list[str] = []
        self._by_id: dict[int, str] = {}
        for owner, method in ((nn.Module, "__init__"), (nn.Module, "__setstate__"), (Optimizer, "__init__")):
            patches.wrap(owner, method, self._register)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def of(self, tensor: Tensor) -> str | None:
        return self._by_id.get(id(tensor))

    def update(self) -> None:
        """Models that are trained come first, so a copy that only one rank keeps changes none of their names."""
        groups = (group for ref in self._optimizers if (each := ref()) for group in getattr(each, "param_groups", ()))
        trained = {id(tensor): tensor for group in groups for tensor in group["params"]}
        alive = [
            each for ref in self._modules for each in [ref()] if each is not None and not isinstance(each, WRAPPERS)
        ]
        alive = [each for each in alive if not vars(each).get("_is_replica")]
        inner = {id(_unwrapped(child)) for module in alive for child in module.children()}
        roots = [each for each in alive if id(each) not in inner and next(each.parameters(), None) is not None]
        roots.sort(key=lambda root: not any(id(each) in trained for each in root.parameters()))
        self.tensors, self._by_id = {}, {}
        classes, seen = Counter[str](), set[int]()
        for index, root in enumerate(roots):
            classes[kind := type(root).__name__] += 1
            prefix = "" if not index else kind if classes[kind] == 1 else f"{kind}#{classes[kind]}"
            for name, module in _walk(root, prefix, seen):
                vars(module)[NAME] = name
                for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                    self._add(f"{name}.{key}".lstrip("."), tensor)
        for index, tensor in enumerate(trained.values()):
            self._add(f"parameter#{index}", tensor)
        self.trained = [name for name, tensor in self.tensors.items() if id(tensor) in trained]

    def _add(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and not nn.parameter.is_lazy(tensor) and id(tensor) not in self._by_id:
            self.tensors[name], self._by_id[id(tensor)] = tensor, name

    def _register(self, original: Function, new: Any, *args: Any, **kwargs: Any) -> None:
        original(new, *args, **kwargs)
        (self._modules if isinstance(new, nn.Module) else self._optimizers).append(weakref.ref(new))


def _unwrapped(module: nn.Module) -> nn.Module:
    return _unwrapped(module.module) if isinstance(module, WRAPPERS) else module


def _walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield name, module
        for key, child in module.named_children():
            yield from _walk(_unwrapped(child), f"{name}.{key}".lstrip("."), seen)
