"""Replacements for DataParallel and DDP in a reference run, which has one process."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, cast

import torch
from torch import nn

from rig.replay.copies import duplicate
from rig.training import randomness
from rig.training.batches import moved

playing: list[int] = []
"""The replica whose chunk a reference is running, if any."""


class Unwrapped(nn.Module):
    """Only calls the module. Code that expects a wrapper finds `module` and `no_sync`; other code finds the module."""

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
    """DataParallel's own scatter and gather around the model itself, in place of replicas on other devices."""

    device_ids: list[int]

    def replicate(self, module: nn.Module, device_ids: Sequence[int]) -> list[nn.Module]:
        return [module] * len(device_ids)

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Sequence[Any]) -> list[Any]:
        outputs, home = [], self.device_ids[0]
        # Replica 0 comes last, so that the others start from the buffers that it then changes for good.
        for index in reversed(range(len(replicas))):
            module = replicas[index]
            with _as_replica(module, home, self.device_ids[index]) if index else nullcontext():
                playing.append(index)
                try:
                    outputs.append(module(*_on(home, inputs[index]), **_on(home, kwargs[index])))
                finally:
                    playing.pop()
        return outputs[::-1]


def unwrapped(kind: type[nn.Module]) -> nn.Module:
    return Unwrapped()


def chunked(kind: type[nn.Module]) -> nn.Module:
    replicates = issubclass(kind, nn.DataParallel)
    return object.__new__(_chunked_class(cast(Any, kind))) if replicates else Unwrapped()


@cache
def _chunked_class(kind: type[nn.Module]) -> type[nn.Module]:
    return type(kind.__name__, (_ChunkByChunk, kind), {})


def _on(index: int, value: Any) -> Any:
    return moved(value, torch.device("cuda", index))


@contextmanager
def _as_replica(model: nn.Module, home: int, device: int) -> Iterator[None]:
    """With that device's random numbers, and with buffers and attributes whose changes are lost afterwards."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    for module, _ in saved:
        buffers = {
            name: None if each is None else duplicate(each, lazily=True) for name, each in module._buffers.items()
        }
        vars(module)["_buffers"] = buffers
    at_home = randomness.read_gpu(home)
    randomness.write_gpu(home, randomness.read_gpu(device))
    try:
        yield
    finally:
        randomness.write_gpu(device, randomness.read_gpu(home))
        randomness.write_gpu(home, at_home)
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
