"""The meter for GPUs: computes on the device, and returns placeholders for values that arrive later."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import attrgetter, getitem
from typing import Any, TypeVar, cast

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import astuple
from torch import Tensor

from rig import devices
from rig.hooks import capture
from rig.hooks.device_reads import Batch, Launched
from rig.hooks.host_copies import Transfers
from rig.hooks.meter import Digests, Meter, Pending, is_only_rank
from rig.sparse import gpu_kernel, invariants, layouts
from rig.sparse.gpu_kernel import GpuKernel
from rig.sparse.layouts import is_sparse
from rig.sparse.reads import Read, Reading

T = TypeVar("T")

_INVALID = "its indices were invalid"
_MOST_JOINED = 1 << 22  # ids
_PLAIN = frozenset({str, int, float, bool, tuple, type(None)})
_is_cpu = attrgetter("is_cpu")


class _Placeholder(Struct, gc=False, eq=False):
    """A step makes hundreds, which outlive it. If the garbage collector tracked them, it would run far more often."""

    function: Callable[..., Any] | None  # None: `value` is known
    arguments: tuple[Any, ...] = ()
    nested: bool = True  # the result may hold other placeholders
    value: Any = None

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
        self._shared: set[Batch] = set()

    @property
    def has_unlaunched(self) -> bool:
        """Whether a placeholder has been handed out whose value no transfer could bring yet."""
        return bool(self._shared)

    def measure(self, reads: Iterable[Read]) -> Pending[list[Reading]]:
        parts: list[tuple[Callable[[], list[Reading]], Sequence[int]]] = []  # some readings, and the wanted ones
        with self._batch() as batch:
            for on_host, some in groupby(reads, _is_on_host) if self._real_gpus else [(False, reads)]:
                if on_host:
                    readings = super().measure(some)
                    parts.append((readings.copy, range(len(readings))))
                    continue
                launched, indices = None, list[int]()
                for read in some:
                    if batch.launched is not launched:
                        launched, indices = batch.launched, []
                        parts.append((launched.readings, indices))
                    indices.append(batch.add(read))
        return _Placeholder(partial(_selected, parts), (), False)  # type: ignore[return-value]

    def read(self, tensor: Tensor) -> Pending[Any]:
        with self._batch(shared=True) as batch:
            return _Placeholder(batch.add_numbers(tensor), (), False)

    def derive(self, function: Callable[..., T], *values: Any) -> Pending[T]:
        return _Placeholder(function, values)  # type: ignore[return-value]

    def item(self, values: Pending[Sequence[Any]], index: int) -> Pending[Any]:
        return _Placeholder(getitem, (values, index), False)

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
            invalid: Callable[[], Any]
            if by_rows:
                invalid = partial(_one, batch.launched, batch.add(Read("invalid", [kept])))
            else:
                invalid = batch.add_numbers(invariants.is_invalid(kept))
            batch.is_urgent = True
        return self.derive(lambda: self._describe(kept) if invalid() else None)

    def canonical(self, tensor: Tensor, problem: str | None = None) -> Tensor:
        """Coalescing waits for the device. A single rank does not need it, and DDP's gradients come coalesced."""
        if not tensor.is_sparse or isinstance(problem, str):
            return tensor
        return tensor.detach() if is_only_rank() else layouts.coalesced(tensor)

    def most_repeats(self, vectors: Sequence[Tensor]) -> Pending[list[int]]:
        """One sort serves all the vectors."""
        ends = np.cumsum([len(each) for each in vectors])
        if len(vectors) < 2 or ends[-1] > _MOST_JOINED or len({each.device for each in vectors}) > 1:
            return super().most_repeats(vectors)
        ids = torch.cat(list(vectors))
        places = torch.arange(len(ids), device=ids.device)
        vector = torch.searchsorted(self.transfers.upload(ends, ids.device), places, right=True)
        keys, order = vector.add(ids, alpha=len(vectors)).sort()
        runs = torch.searchsorted(keys, keys, right=True) - torch.searchsorted(keys, keys)
        return cast(list[int], self.read(ids.new_ones(len(vectors)).scatter_reduce_(0, vector[order], runs, "amax")))

    def first_changed_rows(self, windows: Sequence[Digests]) -> Pending[list[int | None]]:
        """The windows are joined, so that the operations do not grow with their number."""
        if len(windows) < 2 or len({each.device for window in windows for each in window[:3]}) > 1:
            return super().first_changed_rows(windows)
        before, after, exempt, starts = zip(*windows, strict=True)
        lengths, counts = np.array([len(each) for each in before]), [len(each) for each in exempt]
        # An entry before and after each window takes the ids that lie outside it.
        ends = (lengths + 1).cumsum()
        begins = ends - lengths - 1
        table = np.concatenate([begins + 1 - starts, begins, ends, counts])
        numbers = self.transfers.upload(table, before[0].device).view(4, -1)
        shift, low, high = numbers[:3].repeat_interleave(numbers[3], dim=1, output_size=sum(counts))
        gap = numbers[0, :1]
        old, new = (torch.cat([gap, *(part for each in own for part in (each, gap))]) for own in (before, after))
        running = (old != new).index_fill_(0, (torch.cat(exempt) + shift).clamp_(low, high), False).cumsum(0)
        found = self.read(torch.searchsorted(running, running[numbers[1]], right=True))

        def firsts(found: list[int]) -> list[int | None]:
            rows = zip(starts, (found - begins - 1).tolist(), lengths, strict=True)
            return [start + row if row < length else None for start, row, length in rows]

        return self.derive(firsts, found)

    def resolve(self, value: Any) -> Any:
        if type(value) is _Placeholder:
            if (function := value.function) is not None:
                result = function(*(arguments := list(map(self.resolve, value.arguments))))
                if value.nested and type(result) not in _PLAIN and not any(result is each for each in arguments):
                    result = self.resolve(result)
                value.value, value.function, value.arguments = result, None, ()  # this frees its tensors
            return value.value
        if isinstance(value, Struct):
            for name, field in zip(value.__struct_fields__, astuple(value), strict=True):
                if type(field) not in _PLAIN:
                    setattr(value, name, self.resolve(field))
        elif isinstance(value, list):
            return [*value] if _PLAIN.issuperset(map(type, value)) else list(map(self.resolve, value))
        elif isinstance(value, dict):
            if _PLAIN.issuperset(map(type, value.values())):
                return {**value}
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
            self._shared.add(outer)
            yield outer
            return
        self._thread.batch = batch = Batch(self.transfers, self._kernel_on)
        try:
            yield batch
        finally:  # after a hook has failed too, since an event may hold a value from this batch
            self._thread.batch = outer
            try:
                batch.launch()
            finally:
                self._shared.discard(batch)
            if batch.is_urgent:
                self.transfers.send()

    def _kernel_on(self, device: torch.device) -> GpuKernel | None:
        if device not in self._kernels:
            if self._real_gpus and device.type == "cpu":  # in one read with a GPU's tensors, whose kernel is reported
                return None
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


def _is_on_host(read: Read) -> bool:
    return all(map(_is_cpu, read.tensors))


def _selected(parts: list[tuple[Callable[[], list[Reading]], Sequence[int]]]) -> list[Reading]:
    return [each for readings, indices in parts for each in map(readings().__getitem__, indices)]


def _one(launched: Launched, index: int) -> Reading:
    return launched.readings()[index]
