"""Stands in for the optimizer of a script that updates its weights itself."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rig import devices
from rig.hooks.model_tensors import is_readable
from rig.patching import Function, Patches
from rig.sparse.fingerprints import fingerprint
from rig.sparse.layouts import parts


class ManualOptimizer:
    """An update shows only afterwards, by changed weights. So it keeps the gradients that the script clears."""

    def __init__(self, patches: Patches, modules: Callable[[], Iterable[nn.Module]], active: bool) -> None:
        self._modules = modules
        self.optimizer: Optimizer | None = None
        self._gradients: dict[Tensor, Tensor] = {}
        self._weights = ""
        if active:
            patches.wrap(Tensor, "zero_", self._zero)

    def begin(self) -> None:
        if self.optimizer is None and (parameters := self._parameters()):
            self.optimizer = Optimizer(parameters, {})

    def after_backward(self) -> None:
        self._gradients = {each: each.grad for each in self._parameters() if each.grad is not None}
        self._weights = self._read()

    def has_updated(self) -> bool:
        return bool(self._gradients) and self._read() != self._weights

    @contextmanager
    def gradients_restored(self) -> Iterator[None]:
        """As the update had them, after any reduction by hand."""
        kept, self._gradients = self._gradients, {}
        present = {each: each.grad for each in kept}
        for each, gradient in kept.items():
            each.grad = (gradient if each.grad is None or not parts(each.grad)[-1].any() else each.grad).clone()
        try:
            yield
        finally:
            for each, own in present.items():
                each.grad = own

    def _zero(self, original: Function, tensor: Tensor, *args: Any) -> Any:
        if tensor.layout is torch.strided and is_readable(tensor):
            for each in self._gradients:
                if each.grad is not None and not each.grad.is_sparse and each.grad.data_ptr() == tensor.data_ptr():
                    self._gradients[each] = each.grad.clone()
        return original(tensor, *args)

    def _parameters(self) -> list[Tensor]:
        own = (each for module in self._modules() for each in module._parameters.values() if each is not None)
        return list(dict.fromkeys(each for each in own if each.requires_grad and is_readable(each)))

    def _read(self) -> str:
        with devices.current.suspended():
            return fingerprint(*(each.detach() for each in self._gradients))
