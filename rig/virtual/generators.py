"""Random numbers. As with CUDA, each GPU has a generator of its own, and drawing there leaves the CPU's alone."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import Generator as CpuGenerator

from rig.patching import Patches
from rig.virtual.state import process
from rig.virtual.tags import CPU, on_gpu, parse_device

_swap = threading.RLock()


class GpuGenerator(CpuGenerator):
    index: int

    def __new__(cls, index: int) -> "GpuGenerator":
        generator: GpuGenerator = super().__new__(cls)
        generator.index = index
        return generator

    def __init__(self, index: int) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self.index)

    def __reduce__(self) -> Any:
        return GpuGenerator, (self.index,), super().__reduce__()[2]


class _AnyGenerator(type(CpuGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, CpuGenerator) if cls is Generator else type.__instancecheck__(cls, instance)


class Generator(CpuGenerator, metaclass=_AnyGenerator):
    """Replaces ``torch.Generator``."""

    def __new__(cls, device: Any = "cpu") -> Any:
        tag = parse_device(device)
        if tag is not None and tag != CPU:
            return GpuGenerator(tag)
        return CpuGenerator(device) if cls is Generator else super().__new__(cls, device)  # type: ignore[call-arg]


def check_generator(generator: CpuGenerator, device: int) -> None:
    expected = "cuda" if on_gpu(device) else "cpu"
    if generator.device.type != expected:
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{generator.device.type}'")


@contextlib.contextmanager
def drawing_on(index: int) -> Iterator[None]:
    """Lend a GPU's state to the CPU's generator, since many random operators take no ``generator``."""
    gpu, cpu = torch.cuda.default_generators[index], torch.default_generator
    with _swap:
        saved = cpu.get_state()
        cpu.set_state(gpu.get_state())
        try:
            yield
        finally:
            gpu.set_state(cpu.get_state())
            cpu.set_state(saved)


def install(patches: Patches) -> None:
    defaults = tuple(GpuGenerator(index) for index in range(process.count))
    for generator in defaults:
        generator.manual_seed(torch.initial_seed())
    # torch.cuda's own seeding and state functions work on these.
    patches.set(torch.cuda, "default_generators", defaults)
    patches.rebind(torch, Generator=Generator)
