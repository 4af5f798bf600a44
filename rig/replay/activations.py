"""Records a model's inputs, and projections of each module's output and of its gradient."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rig import containers, devices
from rig.hooks.model_tensors import is_readable
from rig.sparse.sketches import project
from rig.store.traces import Array, MicroBatch, Output

NAME = "_rig_name"  # an attribute of each module, which DataParallel copies to its replicas
_MOST_BYTES = 128 << 20  # later activations are left out; the first steps are the ones that are shown
_MOST_INPUT_VALUES = 1 << 20
_Parts = dict[Output, dict[str, Array]]  # by device


class Activations:
    def __init__(self) -> None:
        self._bytes, self._lock = 0, threading.Lock()
        self.depth = 0
        """The number of modules that are running."""
        self._reset()

    def call(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, replica: str = "") -> Any:
        """Call the module. If it has no NAME, as a wrapper does not, only its inputs are recorded.

        `replica` is for a rerun in which the module itself computes the chunk of each DataParallel replica.
        """
        if not self.depth:
            self._record_inputs((args, kwargs))
        with self._lock:
            self.depth += 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            with self._lock:
                self.depth -= 1
        floats = [each for each in _tensors(result, skipped="torchrec.") if each.dim() and each.is_floating_point()]
        trained = [each for each in floats if each.requires_grad]
        outputs = trained or ([] if self._outputs else floats)
        if outputs and (name := vars(module).get(NAME)) is not None and self._bytes < _MOST_BYTES:
            # Each replica counts its own calls.
            replica = devices.current.device_of(outputs[0]) if vars(module).get("_is_replica") else replica
            self._calls[call := (name, replica, bool(trained))] += 1
            for index, output in enumerate(outputs):
                key = name, self._calls[call], index
                self._keep(self._outputs if trained else self._frozen, key, replica, output)
                if trained:
                    output.register_hook(partial(self._keep, self._gradients, key, replica))
        return result

    @property
    def has_outputs(self) -> bool:
        """Whether a forward pass awaits its backward pass."""
        return bool(self._outputs)

    def take(self, loss: float) -> MicroBatch:
        """After a backward pass: all that was recorded since the one before."""
        batch = MicroBatch(inputs=self._inputs, outputs=_joined(self._outputs), gradients=_joined(self._gradients))
        batch.loss, batch.frozen, batch.received = loss, _joined(self._frozen), self._received
        self._reset()
        return batch

    def _reset(self) -> None:
        self._inputs: dict[str, Array] = {}
        self._received: list[str] = []
        self._outputs: _Parts = defaultdict(dict)
        self._gradients: _Parts = defaultdict(dict)
        self._frozen: _Parts = defaultdict(dict)
        self._calls: Counter[tuple[str, str, bool]] = Counter()

    def _keep(self, parts: _Parts, key: Output, replica: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.layout == torch.strided and tensor.numel():
            with torch.no_grad(), devices.current.suspended(), torch._C._DisableAutocast():
                parts[key][replica] = array = project(tensor).cpu().numpy()
            self._bytes += array.nbytes

    def _record_inputs(self, given: Any) -> None:
        for tensor in _tensors(given):
            if tensor.dim() and tensor.numel() and tensor.grad_fn is None and not tensor.is_complex():
                self._received += [str(len(self._inputs))] * tensor.requires_grad
                with devices.current.suspended():
                    self._inputs[str(len(self._inputs))] = _identifying(tensor.detach())


def _identifying(tensor: Tensor) -> Array:
    """Enough of an input to tell its samples apart. Floats are rounded: their last bits can depend on the batch."""
    while tensor.dim() > 3:  # the edges of images are often equal
        tensor = tensor.select(2, tensor.shape[2] // 2)
    if tensor.dim() == 3:
        tensor = tensor[..., :: max(1, tensor.shape[2] // 32)]
    tensor = tensor[:_MOST_INPUT_VALUES, :4096] if tensor.dim() > 1 else tensor[:_MOST_INPUT_VALUES]
    if tensor.is_floating_point():
        return (tensor[:, :64] if tensor.dim() == 2 else tensor).bfloat16().float().cpu().numpy().copy()
    return tensor.long().cpu().numpy().copy()


def _tensors(value: Any, depth: int = 4, skipped: str | tuple[()] = ()) -> Iterator[Tensor]:
    """`skipped` is a package whose objects are left out. TorchRec orders its results' columns by the sharding plan."""
    if isinstance(value, Tensor):
        # The result of a functional collective waits for it when it is read.
        if value.layout == torch.strided and (is_readable(value) or type(value).__name__ == "AsyncCollectiveTensor"):
            yield value
    elif depth and not isinstance(value, nn.Module) and not type(value).__module__.startswith(skipped):
        for _, member in containers.members(value, any_object=True) or ():
            yield from _tensors(member, depth - 1, skipped)


def _joined(parts: _Parts) -> dict[Output, Array]:
    """DataParallel gives each replica a part of the batch."""
    fitting = {key: own for key, own in parts.items() if len({each.shape[1:] for each in own.values()}) == 1}
    return {
        key: np.concatenate([own[n] for n in sorted(own, key=lambda n: (len(n), n))]) for key, own in fitting.items()
    }
