"""Replacements for DataParallel and DDP in a reference run, which has one process."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, cast

import torch
from torch import nn

from rig.replay.snapshot import duplicate
from rig.training.batches import moved
from rig.training.randomness import read_generator, write_generator

current_replica: list[int] = []  # the replica whose chunk a reference is running, if any


class Unwrapped(nn.Module):
    """Only calls the module. It has a wrapper's `module` and `no_sync`, and forwards other attributes."""

    module: nn.Module
    require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get("module")
        if module is None:
            raise AttributeError(name)
        return module if name == "module" else getattr(module, name)


class _ChunkByChunk:
    """Keeps DataParallel's scatter and gather, but runs each chunk on the model itself instead of on a replica."""

    device_ids: list[int]

    def replicate(self, module: nn.Module, device_ids: Sequence[int]) -> list[nn.Module]:
        return [module] * len(device_ids)

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Sequence[Any]) -> list[Any]:
        outputs, first = [], self.device_ids[0]
        # Replica 0 runs last: only its changes to buffers persist, and the others must not see them.
        for index in reversed(range(len(replicas))):
            module = replicas[index]
            with _as_replica(module, first, self.device_ids[index]) if index else nullcontext():
                current_replica.append(index)
                try:
                    args, keywords = moved((inputs[index], kwargs[index]), torch.device("cuda", first))
                    outputs.append(module(*args, **keywords))
                finally:
                    current_replica.pop()
        return outputs[::-1]


def unwrapped(kind: type) -> nn.Module:
    return Unwrapped()


def chunked(kind: type) -> nn.Module:
    replicates = issubclass(kind, nn.DataParallel)
    return object.__new__(_chunked_class(cast(Any, kind))) if replicates else Unwrapped()


@cache
def _chunked_class(kind: type[nn.Module]) -> type[nn.Module]:
    return type(kind.__name__, (_ChunkByChunk, kind), {})


@contextmanager
def _as_replica(model: nn.Module, first: int, device: int) -> Iterator[None]:
    """Use that device's random state, and undo changes to buffers and attributes afterwards."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    for module, _ in saved:
        buffers = module._buffers.items()
        vars(module)["_buffers"] = {name: None if b is None else duplicate(b, lazily=True) for name, b in buffers}
    used, replicas = torch.cuda.default_generators[first], torch.cuda.default_generators[device]
    saved_state = read_generator(used)
    write_generator(used, read_generator(replicas))
    try:
        yield
    finally:
        write_generator(replicas, read_generator(used))
        write_generator(used, saved_state)
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
