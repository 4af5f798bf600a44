"""The part of a tensor that one rank holds, in the whole tensor's indices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

Ranges = tuple[tuple[int, int], ...]  # each from its start to before its stop, in the order in which they are stored


@dataclass(frozen=True)
class Box:
    shape: tuple[int, ...]
    """Of the whole tensor."""
    ranges: tuple[Ranges, ...]
    """For each dimension."""
    flat: bool = False
    """There is one range, over the flattened tensor, and the rank's values have one dimension."""

    @classmethod
    def at(cls, shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]) -> "Box":
        return cls(tuple(shape), tuple(_range(start, start + size) for start, size in zip(offsets, sizes, strict=True)))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls.at(shape, [0] * len(shape), shape)

    @classmethod
    def of_flattened(cls, shape: Sequence[int], start: int, stop: int) -> "Box":
        return cls(tuple(shape), (_range(start, stop),), flat=True)

    @classmethod
    def of_indices(cls, shape: Sequence[int], indices: Sequence[range | Tensor]) -> "Box":
        return cls(tuple(shape), tuple(map(_runs, indices)))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The shape of the rank's values."""
        return tuple(sum(stop - start for start, stop in ranges) for ranges in self.ranges)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.ranges, self.flat))

    @cached_property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @cached_property
    def key(self) -> str:
        """Equal for equal boxes of one tensor, and empty for the whole of it."""
        if self == Box.whole(self.shape):
            return ""
        return ",".join("+".join(f"{start}:{stop}" for start, stop in ranges) or "0:0" for ranges in self.ranges)

    def indices(self, dim: int, device: torch.device) -> Tensor:
        parts = [torch.arange(start, stop, device=device) for start, stop in self.ranges[dim] or ((0, 0),)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def rows(self, local: Tensor) -> Tensor:
        """The global numbers of some of the rank's rows."""
        if len(self.ranges[0]) == 1:
            return local + self.ranges[0][0][0]
        return self.indices(0, local.device)[local]

    def columns(self, device: torch.device) -> Tensor:
        """The positions of a row's values in the flattened row of the whole tensor."""
        columns = torch.zeros(1, dtype=torch.int64, device=device)
        for dim, length in enumerate(self.shape[1:], start=1):
            columns = (columns[:, None] * length + self.indices(dim, device)).flatten()
        return columns

    def take(self, whole: Tensor) -> Tensor:
        """The rank's values, from a dense tensor that has all."""
        whole = whole.reshape(-1) if self.flat else whole
        for dim, ranges in enumerate(self.ranges):
            parts = [whole.narrow(dim, start, stop - start) for start, stop in ranges or ((0, 0),)]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return whole

    def put(self, values: Tensor, whole: Tensor) -> None:
        """Write the rank's values into a dense tensor that has all."""
        if self.flat or not self.shape:
            self.take(whole).copy_(values)
        else:
            places = torch.meshgrid([self.indices(dim, whole.device) for dim in range(len(self.shape))], indexing="ij")
            whole[places] = values

    def as_matrices(self, values: Tensor) -> Iterator[tuple[Tensor, "Box"]]:
        """Views of a flat box that is not empty: the end of a row, whole rows, and the start of a row."""
        [[(start, stop)]], width = self.ranges, math.prod(self.shape[1:])
        first = min(start + -start % width, stop)
        for low, high in pairwise(sorted({start, first, max(first, stop - stop % width), stop})):
            part = values[low - start : high - start].view(-1, min(width, high - low))
            yield part, Box.at((math.prod(self.shape[:1]), width), divmod(low, width), part.shape)


def _range(start: int, stop: int) -> Ranges:
    return ((start, stop),) if start < stop else ()


def _runs(indices: range | Tensor) -> Ranges:
    if isinstance(indices, range):
        return _range(indices.start, indices.stop)
    if not len(indices):
        return ()
    breaks = (indices.diff() != 1).nonzero().flatten()
    starts, lasts = torch.cat([indices[:1], indices[breaks + 1]]), torch.cat([indices[breaks], indices[-1:]])
    return tuple(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))
