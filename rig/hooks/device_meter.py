"""The meter for GPUs: computes on the device, returns placeholders, and fetches their values in one transfer."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from rig.hooks.host_copies import HostCopies
from rig.hooks.meter import Meter, Pending, is_only_rank
from rig.sparse import invariants, layouts, scan
from rig.sparse.layouts import is_sparse
from rig.sparse.reads import Read, Reading, is_exact, reading, spans

T = TypeVar("T")

_INVALID = "its indices were invalid"


class TransferFailed(Exception):
    """A placeholder has no value, because the transfer from the device failed."""


class _Placeholder:
    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute: Callable[[], Any] | None = compute
        self.value: Any = None

    def __bool__(self) -> bool:
        raise TypeError("a hook branched on a value that is still on the device")


class DeviceMeter(Meter):
    deferred = True

    def __init__(self) -> None:
        self._unread: list[tuple[Tensor, list[int]]] = []  # as int64, each with the list that will take its numbers
        self._copies = HostCopies()

    @property
    def waiting(self) -> bool:  # type: ignore[override]
        return bool(self._unread)

    def measure(self, reads: Iterable[Read]) -> Pending[list[Reading]]:
        """The results of one device and dtype are joined, so that one kernel converts them for the transfer."""
        groups, plans = defaultdict(list), []
        for read in reads:
            results, finish = _launch(read)
            plans.append((finish, [((each.device, each.dtype), len(each)) for each in results]))
            for each in results:
                groups[each.device, each.dtype].append(each)

        def readings(fetched: dict[Any, list[Any]]) -> list[Reading]:
            numbers = {key: iter(each) for key, each in fetched.items()}
            return [finish([list(islice(numbers[key], size)) for key, size in places]) for finish, places in plans]

        joined = {key: torch.cat(group) if len(group) > 1 else group[0] for key, group in groups.items()}
        return self.derive(readings, {key: self.read(tensor) for key, tensor in joined.items()})

    def read(self, tensor: Tensor) -> Pending[Any]:
        floating, shape, numbers = tensor.is_floating_point(), tensor.shape, list[int]()
        words = tensor.detach().to(torch.float64 if floating else torch.int64, copy=True).reshape(-1)
        self._unread.append((words.view(torch.int64), numbers))

        def value() -> Any:
            if len(numbers) < shape.numel():
                raise TransferFailed
            return np.array(numbers, np.int64).view(np.float64 if floating else np.int64).reshape(shape).tolist()

        return _Placeholder(value)

    def derive(self, function: Callable[..., T], *values: Any) -> Pending[T]:
        return _Placeholder(lambda: function(*map(self.resolve, values)))  # type: ignore[return-value]

    def fetch(self) -> None:
        unread, self._unread = self._unread, []
        for on_host in (True, False):
            if group := [(words, numbers) for words, numbers in unread if words.is_cpu == on_host]:
                device = group[0][0].device
                fetched = iter(torch.cat([words.to(device, non_blocking=True) for words, _ in group]).tolist())
                for words, numbers in group:
                    numbers.extend(islice(fetched, len(words)))

    def stamp(self, tensor: Tensor) -> Hashable:
        """New at every call, unless reading the tensor again would wait. A write through `.data` is then missed."""
        if not tensor.is_sparse or tensor.is_coalesced() or is_only_rank():
            return object()
        return id(tensor), *((part.data_ptr(), part._version) for part in layouts.parts(tensor))

    def violation(self, tensor: Tensor) -> Pending[str | None]:
        if not is_sparse(tensor):
            return None
        kept = tensor.detach()
        flag = invariants.is_invalid(kept)
        fetched, copy = self.read(flag), self._copies.add(flag)  # a kernel may fail on this very tensor

        def describe() -> str | None:
            try:
                return (invariants.violation(kept) or _INVALID) if self.resolve(fetched) else None
            except TransferFailed:
                return _INVALID if copy[0] else None

        return self.derive(describe)

    def canonical(self, tensor: Tensor, problem: str | None = None) -> Tensor:
        """Coalescing waits for the device. A single rank does not need it, and DDP's gradients come coalesced."""
        return tensor.detach() if is_only_rank() else layouts.coalesced(tensor)

    def resolve(self, value: Any) -> Any:
        if isinstance(value, _Placeholder):
            if value.compute is not None:
                value.value, value.compute = self.resolve(value.compute()), None  # this frees its tensors
            return value.value
        if isinstance(value, Struct):
            for name in value.__struct_fields__:
                setattr(value, name, self.resolve(getattr(value, name)))
        elif isinstance(value, list):
            return list(map(self.resolve, value))
        elif isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        return value


def _launch(read: Read) -> tuple[list[Tensor], Callable[[list[list[Any]]], Reading]]:
    """Start a read on the device. Returns short vectors, and the function that makes the reading of their numbers."""
    found, results, fields = spans(read), [], []
    for totals in map(scan.scan, found):
        for field in totals.__struct_fields__:
            if (value := getattr(totals, field)) is not None:
                results.append(value.reshape(-1))
                fields.append(field)
    seeds, exact = sum(span.seed for span in found), is_exact(read)
    kind = read.kind

    def finish(numbers: list[list[Any]]) -> Reading:
        def of(wanted: str) -> list[list[Any]]:
            return [each for field, each in zip(fields, numbers, strict=True) if field == wanted]

        peak = max((each if math.isfinite(each) else math.inf for [each] in of("peak")), default=0.0)
        sums = [sum(column) for column in zip([0.0] * 5, *of("sums"), strict=True)]
        hashed = seeds + sum(each for [each] in of("hashed"))
        return reading(kind, exact, hashed, peak, any(each for [each] in of("invalid")), sums)

    return results, finish
