"""The exact twin: catches each lookup and sparse product of a reference run, and holds its kernels to `exact`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rig import virtual
from rig.hooks.model_tensors import TABLES, ModelTensors
from rig.patching import Patches
from rig.replay import operations
from rig.replay.exact import Lookup
from rig.replay.operations import Call
from rig.store.measurements import Difference

_LOOKUPS = {name: inspect.signature(getattr(F, name)) for name in ("embedding", "embedding_bag")}
_PLAIN = (nn.Embedding.forward, nn.EmbeddingBag.forward)


class ExactCheck(TorchFunctionMode):
    def __init__(self, model: nn.Module, tolerance: float | None) -> None:
        super().__init__()
        self._tolerance, self._model_tensors = tolerance, ModelTensors().add(model)
        self._busy, self._tracked, self._emulated = False, 0, virtual.is_active()
        self._arrived: list[tuple[Call, Tensor]] = []
        self.differences: list[Difference] = []
        self.skipped: dict[str, str] = {}
        self.drew = False  # from a generator of its own

    @contextmanager
    def catching(self) -> Iterator[None]:
        with Patches() as stack:
            for name in _LOOKUPS:  # from outside, so that a lookup which was put in its place is the one checked
                stack.decorate(F, name, partial(self._around_function, name))
            for _, module in self._model_tensors.modules.values():
                if isinstance(module, TABLES) and ("forward" in vars(module) or type(module).forward not in _PLAIN):
                    stack.decorate(module, "forward", partial(self._around_module, module))
            stack.enter_context(self)
            stack.callback(self._arrived.clear)
            stack.callback(setattr, self, "_model_tensors", ModelTensors())
            yield

    def check_gradients(self) -> None:
        """Run each operation alone, backward from the gradient that reached it, so that nothing else is to blame."""
        while self._arrived:
            call, upstream = self._arrived.pop()
            with self._guarded(self._name(call.subject) or f"a {call.kind}"), torch.enable_grad():
                leaves = {key: each.tensor.detach().requires_grad_() for key, each in call.operands.items()}
                output = call.again(leaves)
                found = torch.autograd.grad(output, list(leaves.values()), upstream, allow_unused=True)
                with virtual.suspended(), torch.no_grad():
                    for key, gradient in zip(leaves, found, strict=True):
                        self._compare_gradient(call, key, gradient, upstream)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        self.drew |= kwargs.get("generator") is not None
        if not self._busy and (describe := operations.describer(func)):
            with self._guarded(func.__name__):
                if (call := describe(func, args, kwargs, output)) is not None:
                    self._note(call)
        return output

    def _around_function(self, name: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def lookup(*args: Any, **kwargs: Any) -> Tensor:
            if self._busy:
                return original(*args, **kwargs)
            self._busy = True
            try:
                output = original(*args, **kwargs)
            finally:
                self._busy = False
            with self._guarded(name):
                given = dict(_LOOKUPS[name].bind(*args, **kwargs).arguments)
                given.pop("max_norm", None)  # the rows are rescaled by now
                self._note(
                    operations.of_lookup(given, name == "embedding_bag", output, lambda own: original(**given | own))
                )
            return output

        return lookup

    def _around_module(self, module: Any, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A lookup module with a `forward` of its own, which may have a backward pass of its own."""

        @wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Tensor:
            tracked, output = self._tracked, original(*args, **kwargs)
            if self._busy or self._tracked > tracked or not torch.is_grad_enabled():
                return output
            with self._guarded(self._name(module.weight) or type(module).__name__):
                self._note(operations.of_module(module, original, args, kwargs, output), may_differ=True)
            return output

        return forward

    def _note(self, call: Call, may_differ: bool = False) -> None:
        with virtual.suspended(), torch.no_grad():
            difference = call.exact.output().against(call.as_rows(call.output.detach()), call.dtype, self._tolerance)
        if may_differ and difference is not None and difference.exceeds:
            raise NotImplementedError("its module's own forward is no plain lookup")
        self._keep(call, "output", difference)

        def arrive(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._arrived.append((call, gradient.detach().clone()))

        output, call.output = call.output, call.output.detach()  # the hook must not keep its own graph alive
        if output.requires_grad and call.operands:
            self._tracked += 1
            output.register_hook(arrive)

    def _compare_gradient(self, call: Call, key: str, gradient: Tensor | None, upstream: Tensor) -> None:
        exact = call.exact.gradient(key, call.as_rows(upstream))
        found = None if gradient is None else call.operands[key].as_rows(gradient)
        difference = exact.against(found, call.dtype, self._tolerance)
        suspect = key == "weight" and isinstance(call.exact, Lookup) and call.exact.is_wrong_on_a_cpu
        if suspect and self._emulated and difference is not None and difference.exceeds:
            raise NotImplementedError("torch's CPU kernel for EmbeddingBag, unlike CUDA's, miscounts frequencies")
        self._keep(call, call.operands[key].what, difference)

    def _keep(self, call: Call, what: str, difference: Difference | None) -> None:
        if difference is not None:
            difference.tensor, difference.where = self._name(call.subject), call.where
            difference.what = f"{call.kind}'s {what}"
            self.differences.append(difference)

    def _name(self, tensor: Tensor) -> str | None:
        return named.name if (named := self._model_tensors.tensors.get(id(tensor))) else None

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        busy, self._busy = self._busy, True
        try:
            yield
        except NotImplementedError as error:
            self.skipped[f"the exact twin of {name}"] = str(error)
        except Exception as error:
            self.skipped[f"the exact twin of {name}"] = f"it raised {type(error).__name__}: {error}"
        finally:
            self._busy = busy
