"""The reference "exact twin": compares each lookup and sparse product of a rerun with `exact_kernels`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rig import devices
from rig.hooks.model_tensors import TABLES, ModelTensors
from rig.patching import Patches
from rig.replay.exact_kernels import Lookup
from rig.replay.kernel_calls import Call, parse_lookup, parse_module, parser_for
from rig.replay.trace import Listener, Trace
from rig.store.measurements import Difference

_LOOKUPS = {name: inspect.signature(getattr(F, name)) for name in ("embedding", "embedding_bag")}
_PLAIN = (nn.Embedding.forward, nn.EmbeddingBag.forward)


class ExactCheck(TorchFunctionMode, Listener):
    def __init__(self, model: nn.Module, tolerance: float | None) -> None:
        super().__init__()
        self._tolerance, self._model_tensors = tolerance, ModelTensors().add(model)
        self._busy = False  # inside a checked operation, or inside the check itself
        self._tracked = 0  # the operations whose gradients will be checked
        self._upstream: list[tuple[Call, Tensor]] = []
        self.differences: list[Difference] = []
        self.skipped: dict[str, str] = {}
        self.saw_generator = False  # an operation got a `generator` argument

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with Patches() as patches, self:
            for name in _LOOKUPS:  # wrapped from outside, so that a user's replacement is the function that is checked
                patches.wrap(F, name, partial(self._run_function, name))
            for _, module in self._model_tensors.modules.values():
                if isinstance(module, TABLES) and ("forward" in vars(module) or type(module).forward not in _PLAIN):
                    patches.wrap(module, "forward", partial(self._run_module, module))
            patches.callback(self._upstream.clear)
            patches.callback(setattr, self, "_model_tensors", ModelTensors())
            yield

    def after_backward(self, trace: Trace) -> None:
        """Run each operation's backward pass alone, from its upstream gradient, to isolate its error."""
        while self._upstream:
            call, upstream = self._upstream.pop()
            with self._skipping_on_error(self._name(call.subject) or f"a {call.kind}"), torch.enable_grad():
                leaves = {key: each.tensor.detach().requires_grad_() for key, each in call.operands.items()}
                output = call.recompute(leaves)
                found = torch.autograd.grad(output, list(leaves.values()), upstream, allow_unused=True)
                with devices.current.suspended(), torch.no_grad():
                    for key, gradient in zip(leaves, found, strict=True):
                        self._compare_gradient(call, key, gradient, upstream)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        self.saw_generator |= kwargs.get("generator") is not None
        if not self._busy and (parse := parser_for(func)):
            with self._skipping_on_error(func.__name__):
                if (call := parse(func, args, kwargs, output)) is not None:
                    self._check_output(call)
        return output

    def _run_function(self, name: str, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if self._busy:
            return original(*args, **kwargs)
        self._busy = True
        try:
            output = original(*args, **kwargs)
        finally:
            self._busy = False
        with self._skipping_on_error(name):
            given = dict(_LOOKUPS[name].bind(*args, **kwargs).arguments)
            given.pop("max_norm", None)  # the call has rescaled the rows already
            call = parse_lookup(given, name == "embedding_bag", output, lambda replaced: original(**given | replaced))
            self._check_output(call)
        return output

    def _run_module(self, module: Any, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """A lookup module with a custom `forward`, which may have a custom backward pass too."""
        tracked, output = self._tracked, original(*args, **kwargs)
        if not self._busy and self._tracked == tracked and torch.is_grad_enabled():
            with self._skipping_on_error(self._name(module.weight) or type(module).__name__):
                self._check_output(parse_module(module, original, args, kwargs, output), may_differ=True)
        return output

    def _check_output(self, call: Call, may_differ: bool = False) -> None:
        with devices.current.suspended(), torch.no_grad():
            difference = call.exact.output().compare(call.as_rows(call.output.detach()), call.dtype, self._tolerance)
        if may_differ and difference is not None and difference.exceeds:
            raise NotImplementedError("the module's custom forward is not a plain lookup")
        self._record(call, "output", difference)

        def save_upstream(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._upstream.append((call, gradient.detach().clone()))

        output, call.output = call.output, call.output.detach()  # the hook must not keep its own graph alive
        if output.requires_grad and call.operands:
            self._tracked += 1
            output.register_hook(save_upstream)

    def _compare_gradient(self, call: Call, key: str, gradient: Tensor | None, upstream: Tensor) -> None:
        exact = call.exact.gradient(key, call.as_rows(upstream))
        found = None if gradient is None else call.operands[key].as_rows(gradient)
        difference = exact.compare(found, call.dtype, self._tolerance)
        suspect = key == "weight" and isinstance(call.exact, Lookup) and call.exact.has_cpu_bug
        if suspect and devices.current.emulated and difference is not None and difference.exceeds:
            raise NotImplementedError("torch's CPU kernel for EmbeddingBag, unlike CUDA's, miscounts frequencies")
        self._record(call, call.operands[key].what, difference)

    def _record(self, call: Call, what: str, difference: Difference | None) -> None:
        if difference is not None:
            difference.tensor, difference.where = self._name(call.subject), call.where
            difference.what = f"{call.kind}'s {what}"
            self.differences.append(difference)

    def _name(self, tensor: Tensor) -> str | None:
        return named.name if (named := self._model_tensors.tensors.get(id(tensor))) else None

    @contextmanager
    def _skipping_on_error(self, name: str) -> Iterator[None]:
        busy, self._busy = self._busy, True
        try:
            yield
        except Exception as error:
            prefix = "" if isinstance(error, NotImplementedError) else f"it raised {type(error).__name__}: "
            self.skipped[f"the exact twin of {name}"] = f"{prefix}{error}"
        finally:
            self._busy = busy
