"""Records the activations of one rerun of a Workload's step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from rig.hooks.model_tensors import wrapped_by
from rig.patching import Function, Patches
from rig.replay import wrapper_stubs
from rig.replay.activations import NAME, Activations
from rig.replay.trace import Listener, Trace
from rig.store.traces import MicroBatch


class RerunActivations(Listener):
    def __init__(self) -> None:
        self.micro_batches: list[MicroBatch] = []
        self._activations = Activations()

    @contextmanager
    def recording(self, model: nn.Module, trace: Trace) -> Iterator[None]:
        """`model` must be a copy, since its modules get an attribute."""

        def call(original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if trace.in_backward:  # checkpointing calls modules again
                return original(module, *args, **kwargs)
            replica = "".join(map(str, wrapper_stubs.current_replica))
            return self._activations.call(original, module, args, kwargs, replica)

        _name(model, "")
        with Patches() as patches:
            patches.wrap(nn.Module, "_call_impl", call)
            yield

    def after_backward(self, trace: Trace) -> None:
        self.micro_batches.append(self._activations.take(trace.losses[-1]))


def _name(module: nn.Module, name: str) -> None:
    """As the parameters are named: a wrapper adds nothing to the path."""
    inner = module.module if isinstance(module, wrapper_stubs.Unwrapped) else wrapped_by(module)
    if inner is not None:
        _name(inner, name)
    elif NAME not in vars(module):
        vars(module)[NAME] = name
        for key, child in module.named_children():
            _name(child, f"{name}.{key}".lstrip("."))
