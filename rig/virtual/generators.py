"""Random numbers. As with CUDA, each GPU has a generator of its own, and drawing there leaves the CPU's alone."""

import contextlib
import copy
import hashlib
import struct
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch._C import Generator as CpuGenerator

from rig.patching import Patches
from rig.virtual.state import process
from rig.virtual.tags import CPU, on_gpu, parse_device, tag_of

_STATE = struct.Struct("=QQ")
_STEP = 4  # CUDA's offsets are multiples of this

_swap = threading.RLock()
_by_address: "weakref.WeakValueDictionary[int, GpuGenerator]" = weakref.WeakValueDictionary()


class GpuGenerator(CpuGenerator):
    """Its state is CUDA's: a seed and an offset. DTensor moves the offset to give each shard other numbers."""

    index: int
    _seed = _offset = 0

    def __new__(cls, index: int) -> "GpuGenerator":
        generator: GpuGenerator = super().__new__(cls)
        generator.index, generator._seed = index, CpuGenerator.initial_seed(generator)
        _by_address[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    def __init__(self, index: int) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self.index)

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Self:
        if offset % _STEP:
            raise RuntimeError(f"offset must be a multiple of {_STEP}")
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.packed()), dtype=torch.uint8).clone()

    def set_state(self, state: Tensor) -> Self:
        if state.dtype != torch.uint8 or on_gpu(tag_of(state)):
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self.__setstate__(bytes(state.tolist()))
        return self

    def clone_state(self) -> Self:
        return copy.copy(self)

    def packed(self) -> bytes:
        return _STATE.pack(self._seed, self._offset)

    def __reduce__(self) -> Any:
        return GpuGenerator, (self.index,), self.packed()

    def __setstate__(self, state: Any) -> None:
        seed, offset = _STATE.unpack(state)
        self.manual_seed(seed).set_offset(offset)


def as_given(generator: CpuGenerator) -> CpuGenerator:
    """Below the dispatcher, a generator arrives as a new object of the base class."""
    return _by_address.get(generator._cdata, generator)  # type: ignore[attr-defined]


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
def drawing_on(index: int, given: CpuGenerator | None) -> Iterator[None]:
    """Seed the generator that the kernel will use from the GPU's state. Without a `given` one, that is the CPU's."""
    gpu = torch.cuda.default_generators[index] if given is None else as_given(given)
    if not isinstance(gpu, GpuGenerator):
        yield
        return
    used = torch.default_generator if given is None else gpu
    with _swap:
        saved = CpuGenerator.get_state(used)
        seed = int.from_bytes(hashlib.sha256(gpu.packed()).digest()[:4])  # the CPU's engine takes 32 bits
        CpuGenerator.manual_seed(used, seed)
        before = CpuGenerator.get_state(used)
        try:
            yield
        finally:
            if not torch.equal(before, CpuGenerator.get_state(used)):  # attention without dropout draws nothing
                gpu.set_offset(gpu.get_offset() + _STEP)
            CpuGenerator.set_state(used, saved)


def install(patches: Patches) -> None:
    defaults = tuple(GpuGenerator(index) for index in range(process.count))
    for generator in defaults:
        generator.manual_seed(torch.initial_seed())
    # torch.cuda's own seeding and state functions work on these.
    patches.set(torch.cuda, "default_generators", defaults)
    patches.rebind(torch, Generator=Generator)
