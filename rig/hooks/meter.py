"""Turns tensors into the values of events.

On a CPU that happens at once. On a GPU every value read back stalls the stream, so `DeviceMeter` computes on the
device, returns placeholders, and fetches them all in one transfer. A hook must therefore never branch on a `Pending`
value. It passes the value to `derive`, or puts it into an event.
"""

import cmath
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from msgspec import Struct
from torch import Tensor

from rig.hooks.host_copies import HostCopies
from rig.patching import Function
from rig.sparse import fingerprints, host, invariants, layouts, sketches
from rig.sparse.boxes import Box
from rig.sparse.layouts import is_sparse
from rig.store.events import Sketch

T = TypeVar("T")
Pending: TypeAlias = Annotated[T, "may be a placeholder"]
Kind = Literal["fingerprint", "peak", "finite", "sketch"]
Reading = Any  # by kind: `str`, `float | None` (`None`: not finite), `bool` or `Sketch`

_INVALID = "its indices were invalid"


class Read(Struct, gc=False):
    """A request for one value. A fingerprint or a test for finite values can cover several tensors."""

    kind: Kind
    tensors: Sequence[Tensor]
    # Where `fill` stores the reading: in a record's field, or at the end of a dict's entry.
    record: Any = None
    field: str = ""
    box: Box | None = None  # for the sketch of a shard


class TransferFailed(Exception):
    """A placeholder has no value, because the transfer from the device failed."""


class Meter:
    deferred = False
    waiting = False  # whether any placeholder has no value yet

    def measure(self, reads: Iterable[Read]) -> Pending[list[Reading]]:
        """It takes the reads one at a time, so a generator's temporary tensors need not all be in memory at once."""
        return [_sketch(read) if read.kind == "sketch" else _ON_HOST[read.kind](*read.tensors) for read in reads]

    def measure_one(self, kind: Kind, tensor: Tensor) -> Pending[Reading]:
        return self.derive(itemgetter(0), self.measure([Read(kind, [tensor])]))

    def sketch(self, tensor: Tensor, box: Box | None = None) -> Pending[Sketch]:
        return cast(Sketch, self.derive(itemgetter(0), self.measure([Read("sketch", [tensor], box=box)])))

    def fingerprint(self, *tensors: Tensor) -> Pending[str]:
        return cast(str, self.derive(itemgetter(0), self.measure([Read("fingerprint", tensors)])))

    def fingerprints(self, tensors: dict[str, Tensor]) -> Pending[dict[str, str]]:
        readings = self.measure(Read("fingerprint", [tensor]) for tensor in tensors.values())
        return self.derive(lambda names, values: dict(zip(names, values, strict=True)), list(tensors), readings)

    def fill(self, result: T, reads: Iterable[Read]) -> Pending[T]:
        """Measure the reads in one batch, and return `result` once each reading is stored in its place."""
        places: list[tuple[Any, str]] = []

        def noted() -> Iterator[Read]:
            for read in reads:
                places.append((read.record, read.field))
                yield read

        def filled(readings: list[Reading]) -> T:
            for (record, field), reading in zip(places, readings, strict=True):
                if type(record) is dict:
                    record[field] += reading
                else:
                    setattr(record, field, reading)
            return result

        return self.derive(filled, self.measure(noted()))

    def read(self, tensor: Tensor) -> Pending[Any]:
        """`tensor.tolist()`, for a few numbers."""
        return tensor.tolist()

    def derive(self, function: Callable[..., T], *values: Any) -> Pending[T]:
        return function(*values)

    def fetch(self) -> None:
        """Transfer all that has been read."""

    def resolve(self, value: Pending[T]) -> T:
        """Replace every placeholder in the value. They must have been fetched."""
        return value

    def stamp(self, tensor: Tensor) -> Hashable:
        """A value that is known at once, and changes when a sparse tensor does."""
        return fingerprints.fingerprint(tensor), tensor.is_sparse and tensor.is_coalesced()

    def violation(self, tensor: Tensor) -> Pending[str | None]:
        if tensor.is_sparse and tensor.sparse_dim() == 1 and (indices := host.array(tensor._indices())) is not None:
            whole = indices.shape[1] == tensor._values().shape[0]
            if whole and host.are_valid_rows(indices[0], tensor.shape[0], tensor.is_coalesced()):
                return None
        return invariants.violation(tensor)

    def canonical(self, tensor: Tensor, problem: str | None = None) -> Tensor:
        """The form in which ranks compare a tensor. Coalescing one with a `problem` could crash."""
        return tensor if problem or not tensor.is_sparse else layouts.coalesced(tensor)

    def number(self, scalar: Tensor) -> Pending[float | None]:
        """`None` if it is not finite."""
        return self.derive(_finite, self.read(scalar.real))

    def most_repeats(self, tensor: Tensor) -> Pending[int]:
        indices = self._array(tensor._indices())
        return self.read(layouts.most_repeats(tensor)) if indices is None else host.most_repeats(indices[0])

    def first_changed_row(self, before: Tensor, after: Tensor, exempt: Tensor) -> Pending[int | None]:
        """`exempt` may name rows that the tensors do not have."""
        old, new, rows = self._array(before), self._array(after), self._array(exempt)
        if old is not None and new is not None and rows is not None:
            return host.first_changed_row(old, new, rows)
        # Those rows are clamped to one extra entry at each end.
        changed = torch.nn.functional.pad(fingerprints.changed_rows(before, after), (1, 1))
        changed.index_fill_(0, (exempt + 1).clamp(0, len(before) + 1), False)
        return self.derive(lambda at: at - 1 if at else None, self.read(changed.view(torch.uint8).argmax()))

    def _array(self, tensor: Tensor) -> host.Array | None:
        return None if self.deferred else host.array(tensor)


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


def is_only_rank() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def _launch(read: Read) -> tuple[list[Tensor], Callable[[list[list[Any]]], Reading]]:
    """Start a read on the device. Returns short vectors, and the function that makes the reading of their numbers."""
    if read.kind == "fingerprint":
        outline = b"".join(map(fingerprints.outline, read.tensors))
        words = [word for tensor in read.tensors for word in fingerprints.words_on_device(tensor)]
        return words, lambda numbers: xxhash.xxh3_64_hexdigest(outline + repr(numbers).encode())
    if read.kind == "sketch":
        return [sketches.sketch(read.tensors[0], read.box)], lambda numbers: _with_norm(numbers[0])
    peaks = [layouts.peak(tensor)[None] for tensor in read.tensors]
    if read.kind == "peak":
        return peaks, lambda numbers: _finite(numbers[0][0])
    return peaks, lambda numbers: all(math.isfinite(peak) for [peak] in numbers)


def _peak(tensor: Tensor) -> float | None:
    if (values := host.array(tensor)) is None or values.size > host.ONE_PASS_FROM:
        return _finite(layouts.peak(tensor).item())
    return _finite(host.peak(values))


def _all_finite(*tensors: Tensor) -> bool:
    """A sum is the quickest test, but finite values can overflow in it."""
    for each in tensors:
        if (is_sparse(each) or not cmath.isfinite(each.sum().item())) and _peak(each) is None:
            return False
    return True


def as_sketch(numbers: list[float]) -> Sketch:
    return [_finite(each) for each in numbers]


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def _sketch(read: Read) -> Sketch:
    return _with_norm(sketches.sketch(read.tensors[0], read.box).tolist())


def _with_norm(sums: list[float]) -> Sketch:
    return [*map(_finite, sums[:-1]), _finite(math.sqrt(sums[-1]))]


_ON_HOST: dict[Kind, Function] = {
    "fingerprint": fingerprints.fingerprint,
    "peak": _peak,
    "finite": _all_finite,
}
