"""Turns tensors into the values of events.

On a CPU that happens at once. On a GPU every value read back stalls the stream, so `DeviceMeter` computes on the
device, hands out placeholders, and fetches them all in one transfer. Hooks therefore never branch on what a meter
returns: they pass it to `derive`.
"""

import cmath
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash
from msgspec import Struct
from torch import Tensor

from rig.hooks.host_copies import HostCopies
from rig.sparse import fingerprints, host, invariants, layouts, sketches
from rig.sparse.layouts import is_sparse
from rig.store.events import Sketch, algorithm

T = TypeVar("T")

_INVALID = "its indices were invalid"


class Lost(Exception):
    """The transfer that should have brought a placeholder's value has failed."""


class Meter:
    algorithm = algorithm(on_gpus=False)
    deferred = False
    waiting = False  # whether any placeholder has no value yet

    def read(self, tensor: Tensor) -> Any:
        """`tensor.tolist()`, for a few numbers."""
        return tensor.tolist()

    def derive(self, function: Callable[..., T], *values: Any) -> T:
        return function(*values)

    def fetch(self) -> None:
        """Transfer all that has been read."""

    def resolve(self, value: T) -> T:
        """The value, with what its placeholders stand for in their places. They must have been fetched."""
        return value

    def settle(self, value: T) -> T:
        self.fetch()
        return self.resolve(value)

    def fingerprint(self, *tensors: Tensor) -> str:
        return fingerprints.fingerprint(*tensors)

    def stamp(self, tensor: Tensor) -> Hashable:
        """A value that is known at once, and changes when a sparse tensor does."""
        return self.fingerprint(tensor), tensor.is_sparse and tensor.is_coalesced()

    def violation(self, tensor: Tensor) -> str | None:
        if tensor.is_sparse and tensor.sparse_dim() == 1 and (indices := self._array(tensor._indices())) is not None:
            whole = indices.shape[1] == tensor._values().shape[0]
            if whole and host.are_valid_rows(indices[0], tensor.shape[0], tensor.is_coalesced()):
                return None
        return invariants.violation(tensor)

    def canonical(self, tensor: Tensor, problem: str | None) -> Tensor:
        """The form in which ranks compare a tensor. Coalescing one with a `problem` could crash."""
        return tensor if problem or not tensor.is_sparse else layouts.coalesced(tensor)

    def number(self, scalar: Tensor) -> float | None:
        """`None` if it is not finite."""
        return self.derive(_finite, self.read(scalar.real))

    def peak(self, tensor: Tensor) -> float | None:
        values = self._array(tensor)
        if values is None or values.size > host.ONE_PASS_FROM:
            return self.number(layouts.peak(tensor))
        return _finite(host.peak(values))

    def all_finite(self, *tensors: Tensor) -> bool:
        # One pass will do, unless finite values overflow in their sum.
        if not self.deferred and all(not is_sparse(each) and cmath.isfinite(each.sum().item()) for each in tensors):
            return True
        return self.derive(lambda peaks: None not in peaks, list(map(self.peak, tensors)))

    def sketch(self, tensor: Tensor) -> Sketch:
        return self.derive(_with_norm, self.read(sketches.sketch(tensor)))

    def most_repeats(self, tensor: Tensor) -> int:
        indices = self._array(tensor._indices())
        return self.read(layouts.most_repeats(tensor)) if indices is None else host.most_repeats(indices[0])

    def first_changed_row(self, before: Tensor, after: Tensor, exempt: Tensor) -> int | None:
        """`exempt` may name rows that the tensors do not have."""
        old, new, rows = self._array(before), self._array(after), self._array(exempt)
        if old is not None and new is not None and rows is not None:
            return host.first_changed_row(old, new, rows)
        # One entry more at each end takes those rows.
        changed = torch.nn.functional.pad(fingerprints.changed_rows(before, after), (1, 1))
        changed.index_fill_(0, (exempt + 1).clamp(0, len(before) + 1), False)
        return self.derive(lambda at: at - 1 if at else None, self.read(changed.view(torch.uint8).argmax()))

    def _array(self, tensor: Tensor) -> host.Array | None:
        return None if self.deferred else host.array(tensor)


class _Placeholder:
    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute = compute

    def __bool__(self) -> bool:
        raise TypeError("a hook branched on a value that is still on the device")


class DeviceMeter(Meter):
    algorithm = algorithm(on_gpus=True)
    deferred = True

    def __init__(self) -> None:
        self._unread: list[tuple[Tensor, list[int]]] = []  # as int64, each with the list that will take its numbers
        self._copies = HostCopies()

    @property
    def waiting(self) -> bool:  # type: ignore[override]
        return bool(self._unread)

    def read(self, tensor: Tensor) -> Any:
        floating, shape, numbers = tensor.is_floating_point(), tensor.shape, list[int]()
        words = tensor.detach().to(torch.float64 if floating else torch.int64, copy=True).reshape(-1)
        self._unread.append((words.view(torch.int64), numbers))

        def value() -> Any:
            if len(numbers) < shape.numel():
                raise Lost
            fetched = torch.tensor(numbers, dtype=torch.int64, device="cpu").numpy()
            return (fetched.view("float64") if floating else fetched).reshape(shape).tolist()

        return _Placeholder(value)

    def derive(self, function: Callable[..., T], *values: Any) -> T:
        return _Placeholder(lambda: function(*map(self.resolve, values)))  # type: ignore[return-value]

    def fetch(self) -> None:
        unread, self._unread = self._unread, []
        for on_host in (True, False):
            if group := [(words, numbers) for words, numbers in unread if words.is_cpu == on_host]:
                device = group[0][0].device
                fetched = iter(torch.cat([words.to(device, non_blocking=True) for words, _ in group]).tolist())
                for words, numbers in group:
                    numbers.extend(next(fetched) for _ in range(len(words)))

    def fingerprint(self, *tensors: Tensor) -> str:
        outline = b"".join(map(fingerprints.outline, tensors))
        words = [self.read(word) for tensor in tensors for word in fingerprints.words_on_device(tensor)]
        return self.derive(lambda words: xxhash.xxh3_64_hexdigest(outline + repr(words).encode()), words)

    def stamp(self, tensor: Tensor) -> Hashable:
        """New at every call, unless reading the tensor again would wait. A write through `.data` then goes unseen."""
        if not tensor.is_sparse or tensor.is_coalesced() or _is_alone():
            return object()
        return id(tensor), *((part.data_ptr(), part._version) for part in layouts.parts(tensor))

    def violation(self, tensor: Tensor) -> str | None:
        if not layouts.is_sparse(tensor):
            return None
        kept = tensor.detach()
        flag = invariants.is_invalid(kept)
        fetched, copy = self.read(flag), self._copies.add(flag)  # a kernel may fail on this very tensor

        def words() -> str | None:
            try:
                return (invariants.violation(kept) or _INVALID) if self.resolve(fetched) else None
            except Lost:
                return _INVALID if copy[0] else None

        return self.derive(words)

    def canonical(self, tensor: Tensor, problem: str | None) -> Tensor:
        """Coalescing waits for the device. One process has nobody to compare with, and DDP's come coalesced."""
        return tensor.detach() if _is_alone() else layouts.coalesced(tensor)

    def resolve(self, value: Any) -> Any:
        if isinstance(value, _Placeholder):
            result = self.resolve(value.compute())
            value.compute = lambda: result  # and let go of the tensors
            return result
        if isinstance(value, Struct):
            for name in value.__struct_fields__:
                setattr(value, name, self.resolve(getattr(value, name)))
        elif isinstance(value, list):
            return list(map(self.resolve, value))
        elif isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        return value


def _is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def _with_norm(sums: list[float]) -> Sketch:
    return [*map(_finite, sums[:-1]), _finite(math.sqrt(sums[-1]))]
