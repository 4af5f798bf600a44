"""The meter for GPUs: computes on the device, and returns placeholders for values that arrive later."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import getitem
from typing import Any, TypeVar

import torch
from msgspec import Struct
from torch import Tensor

from rig import devices
from rig.hooks import capture
from rig.hooks.device_reads import Batch
from rig.hooks.host_copies import Transfers
from rig.hooks.meter import Meter, Pending, is_only_rank
from rig.sparse import gpu_kernel, invariants, layouts
from rig.sparse.gpu_kernel import GpuKernel
from rig.sparse.layouts import is_sparse
from rig.sparse.reads import Read, Reading

T = TypeVar("T")

_INVALID = "its indices were invalid"


class _Placeholder:
    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute: Callable[[], Any] | None = compute
        self.value: Any = None

    def __bool__(self) -> bool:
        raise TypeError("a hook branched on a value that is still on the device")


class _ThreadState(threading.local):
    batch: Batch | None = None  # that of the `measure` whose generator is running
    without_device = False


class DeviceMeter(Meter):
    deferred = True

    def __init__(self, real_gpus: bool = False) -> None:
        """Without `real_gpus`, tensors on the CPU are read as if they were on one, for tests."""
        self.transfers = Transfers()
        self._real_gpus, self._thread = real_gpus, _ThreadState()
        self._kernels: dict[torch.device, GpuKernel | None] = {}

    def measure(self, reads: Iterable[Read]) -> Pending[list[Reading]]:
        values: list[Callable[[], Reading]] = []
        with self._batch() as batch:
            for read in reads:
                if self._real_gpus and all(each.is_cpu for each in read.tensors):
                    values.append(partial(getitem, super().measure([read]), 0))
                else:
                    values.append(batch.add(read))
        return _Placeholder(lambda: [value() for value in values])  # type: ignore[return-value]

    def read(self, tensor: Tensor) -> Pending[Any]:
        with self._batch(shared=True) as batch:
            return _Placeholder(batch.add_numbers(tensor))

    def derive(self, function: Callable[..., T], *values: Any) -> Pending[T]:
        return _Placeholder(lambda: function(*map(self.resolve, values)))  # type: ignore[return-value]

    def fetch(self) -> None:
        self.transfers.send()
        self.transfers.wait(self.transfers.latest())

    def stamp(self, tensor: Tensor) -> Hashable:
        """New at every call, unless reading the tensor again would wait. A write through `.data` is then missed."""
        if not tensor.is_sparse or tensor.is_coalesced() or is_only_rank():
            return object()
        return id(tensor), *((part.data_ptr(), part._version) for part in layouts.parts(tensor))

    def violation(self, tensor: Tensor) -> Pending[str | None]:
        """The answer is sent at once, since the next kernel may fail on this very tensor, as in coalescing it."""
        if not is_sparse(tensor):
            return None
        if self._real_gpus and tensor.is_cpu:
            return invariants.violation(tensor)
        kept = tensor.detach()
        by_rows = kept.is_sparse and kept.sparse_dim() == 1 and kept._indices().numel() == len(kept._values())
        with self._batch(shared=not kept.is_sparse or kept.is_coalesced() or is_only_rank()) as batch:
            invalid = batch.add(Read("invalid", [kept])) if by_rows else batch.add_numbers(invariants.is_invalid(kept))
            batch.is_urgent = True
        return self.derive(lambda: self._describe(kept) if invalid() else None)

    def canonical(self, tensor: Tensor, problem: str | None = None) -> Tensor:
        """Coalescing waits for the device. A single rank does not need it, and DDP's gradients come coalesced."""
        if not tensor.is_sparse or isinstance(problem, str):
            return tensor
        return tensor.detach() if is_only_rank() else layouts.coalesced(tensor)

    def resolve(self, value: Any) -> Any:
        if isinstance(value, _Placeholder):
            if (compute := value.compute) is not None:
                value.value, value.compute = self.resolve(compute()), None  # this frees its tensors
            return value.value
        if isinstance(value, Struct):
            for name in value.__struct_fields__:
                setattr(value, name, self.resolve(getattr(value, name)))
        elif isinstance(value, list):
            return list(map(self.resolve, value))
        elif isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        return value

    @contextmanager
    def without_device(self) -> Iterator[None]:
        """On this thread, `resolve` makes no call to torch."""
        self._thread.without_device = True
        try:
            yield
        finally:
            self._thread.without_device = False

    @contextmanager
    def _batch(self, shared: bool = False) -> Iterator[Batch]:
        """`shared`: inside the generator of a `measure`, use that one's launch."""
        if (outer := self._thread.batch) is not None and shared:
            yield outer
            return
        self._thread.batch = batch = Batch(self.transfers, self._kernel_on)
        try:
            yield batch
        finally:  # after a hook has failed too, since an event may hold a value from this batch
            self._thread.batch = outer
            batch.launch()
            if batch.is_urgent:
                self.transfers.send()

    def _kernel_on(self, device: torch.device) -> GpuKernel | None:
        if device not in self._kernels:
            found = (
                "the GPUs are emulated" if devices.current.emulated and device.type != "cpu" else gpu_kernel.on(device)
            )
            self._kernels[device] = None if isinstance(found, str) else found
            if isinstance(found, str):
                self.kernel = "torch", found
            elif None not in self._kernels.values():
                self.kernel = "Triton", ""
        return self._kernels[device]

    def _describe(self, invalid: Tensor) -> str:
        """It waits for the device, which may have failed since."""
        if not self._thread.without_device and not capture.is_under_way():
            with suppress(RuntimeError), devices.current.suspended():
                return invariants.violation(invalid) or _INVALID
        return _INVALID
