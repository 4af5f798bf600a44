"""Turns tensors into the values of events.

On a CPU that happens at once. On a GPU every value read back stalls the stream, so `DeviceMeter` returns placeholders.
A hook must therefore never branch on a `Pending` value. It passes the value to `derive`, or puts it into an event.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rig.sparse import fingerprints, invariants, kernel, layouts, scan
from rig.sparse.boxes import Box
from rig.sparse.reads import Kind, Reading, finite_or_none
from rig.sparse.reads import Read as Read
from rig.store.events import Sketch

T = TypeVar("T")
Pending: TypeAlias = Annotated[T, "may be a placeholder"]
# The digests of a window's rows before and after, ids of rows that are exempt, and the id of the window's first row.
Digests = tuple[Tensor, Tensor, Tensor, int]


class Meter:
    deferred = False

    @cached_property
    def kernel(self) -> tuple[str, str]:
        """What reads the tensors, and why nothing quicker does."""
        return (built.name, "") if (built := kernel.best()) else ("torch", "the rig's C kernel is not built")

    def measure(self, reads: Iterable[Read]) -> Pending[list[Reading]]:
        """It takes a few megabytes of reads at a time, so a generator's temporary tensors need not all be in memory.

        A tensor must not change, and `digests` must not be used, until this returns.
        """
        return built.measure(reads) if (built := kernel.best()) else [scan.measure(read) for read in reads]

    def measure_read(self, read: Read) -> Pending[Reading]:
        return self.item(self.measure([read]), 0)

    def measure_one(self, kind: Kind, tensor: Tensor) -> Pending[Reading]:
        return self.measure_read(Read(kind, [tensor]))

    def sketch(self, tensor: Tensor, box: Box | None = None, share: int | None = None) -> Pending[Sketch]:
        return cast(Sketch, self.measure_read(Read("sketch", [tensor], box=box, share=share)))

    def fingerprint(self, *tensors: Tensor) -> Pending[str]:
        return cast(str, self.measure_read(Read("fingerprint", tensors)))

    def fingerprints(self, tensors: dict[str, Tensor]) -> Pending[dict[str, str]]:
        readings = self.measure(Read("fingerprint", [tensor]) for tensor in tensors.values())
        return self.derive(lambda names, values: dict(zip(names, values, strict=True)), list(tensors), readings)

    def fill(self, result: T, reads: Iterable[Read]) -> Pending[T]:
        """Measure the reads in one batch, and return `result` once each reading is stored in its place."""
        records: list[Any] = []
        fields: list[Any] = []

        def noted() -> Iterator[Read]:
            for read in reads:
                records.append(read.record)
                fields.append(read.field)
                yield read

        def filled(readings: list[Reading]) -> T:
            for record, field, reading in zip(records, fields, readings, strict=True):
                if type(field) is tuple:
                    setattr(record, field[0], reading[0])
                    setattr(record, field[1], reading[1])
                elif type(record) is dict:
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

    def item(self, values: Pending[Sequence[Any]], index: int) -> Pending[Any]:
        return values[index]

    def fetch(self) -> None:
        """Transfer all that has been read."""

    def resolve(self, value: Pending[T]) -> T:
        """Replace every placeholder in the value. They must have been fetched."""
        return value

    def stamp(self, tensor: Tensor) -> Hashable:
        """A value that is known at once, and changes when a sparse tensor does."""
        return fingerprints.fingerprint(tensor), tensor.is_sparse and tensor.is_coalesced()

    def violation(self, tensor: Tensor) -> Pending[str | None]:
        by_rows = tensor.is_sparse and tensor.sparse_dim() == 1 and tensor._indices().numel() == len(tensor._values())
        if by_rows and not self.measure([Read("invalid", [tensor])])[0]:
            return None
        return invariants.violation(tensor)

    def canonical(self, tensor: Tensor, problem: str | None = None) -> Tensor:
        """The form in which ranks compare a tensor. Coalescing one with a `problem` could crash."""
        return tensor if problem or not tensor.is_sparse else layouts.coalesced(tensor)

    def number(self, scalar: Tensor) -> Pending[float | None]:
        """`None` if it is not finite."""
        return self.derive(finite_or_none, self.read(scalar.real))

    def most_repeats(self, vectors: Sequence[Tensor]) -> Pending[list[int]]:
        """For each vector of ids, how often its most frequent one occurs."""
        built = None if self.deferred else kernel.best()
        counts = [
            built.most_repeats(ids) if built and kernel.is_vector(ids) else self.read(layouts.most_repeats(ids))
            for ids in vectors
        ]
        return self.derive(list, counts)

    def first_changed_rows(self, windows: Sequence[Digests]) -> Pending[list[int | None]]:
        """For each window, the first row that has changed and is not exempt. It may overwrite the later digests."""
        built = None if self.deferred else kernel.best()
        firsts = [
            built.first_changed_row(before, after, exempt, start)
            if built and all(map(kernel.is_vector, (before, after, exempt)))
            else self._first_changed_row(before, after, exempt, start)
            for before, after, exempt, start in windows
        ]
        return self.derive(list, firsts)

    def _first_changed_row(self, before: Tensor, after: Tensor, exempt: Tensor, start: int) -> Pending[int | None]:
        changed = torch.nn.functional.pad(before != after, (1, 1))  # other rows are clamped to an entry at each end
        changed.index_fill_(0, exempt.to(changed.device).clamp(start - 1, start + len(before)) - (start - 1), False)
        return self.derive(lambda at: start + at - 1 if at else None, self.read(changed.view(torch.uint8).argmax()))


def is_only_rank() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1
