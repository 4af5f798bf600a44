"""A tensor's mathematical value, in one form for all layouts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rig.sparse.invariants import violation
from rig.sparse.layouts import BY_ROW, is_sparse, parts


class Malformed(ValueError):
    """An invalid sparse tensor, whose value is undefined. The message says why."""


@dataclass(frozen=True)
class Entries:
    """A tensor's slices, on the CPU; all other elements are zero. A dense tensor is one slice with an empty index."""

    shape: tuple[int, ...]
    indices: Tensor  # indexed dimensions x slices
    values: Tensor  # slices x the other dimensions

    @classmethod
    def of(cls, tensor: Tensor) -> "Entries":
        """Ignores `is_coalesced`: the indices may be repeated and in any order."""
        shape, stored = tuple(tensor.shape), [part.cpu().resolve_conj().resolve_neg() for part in parts(tensor)]
        if not is_sparse(tensor):
            return cls(shape, torch.zeros(0, 1, dtype=torch.long, device="cpu"), stored[0][None])
        try:
            indices, values = stored if len(stored) == 2 else _decompressed(tensor.layout, *stored)
        except RuntimeError as error:
            raise Malformed(violation(tensor) or str(error)) from error
        inside = ((along >= 0) & (along < size) for along, size in zip(indices, shape, strict=False))
        if indices.shape[1] != len(values) or not all(map(torch.all, inside)):
            raise Malformed(violation(tensor))
        return cls(shape, indices, values)

    def indexed_by(self, dims: int) -> "Entries":
        """The same value with `dims` indexed dimensions. Slices of zeros are dropped, so it never grows much."""
        more = dims - len(self.indices)
        if more == 0:
            return self
        filled = self.values != 0
        where = (filled.flatten(more + 1).any(-1) if filled.dim() > more + 1 else filled).nonzero().T
        return Entries(self.shape, torch.cat([self.indices[:, where[0]], where[1:]]), self.values[tuple(where)])


def aligned(first: Entries, second: Entries) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted, distinct indices at which either has a slice, and the slices of each there."""
    dims = max(len(first.indices), len(second.indices))
    first, second = first.indexed_by(dims), second.indexed_by(dims)
    indices, slots = _unique_columns(torch.cat([first.indices, second.indices], dim=1))
    left, right = slots.split([len(first.values), len(second.values)])
    return indices, _summed(first.values, left, indices.shape[1]), _summed(second.values, right, indices.shape[1])


def widened(values: Tensor) -> Tensor:
    if values.is_complex():
        return values.to(torch.complex128)
    return values.to(torch.float64 if values.is_floating_point() else torch.long)


def _unique_columns(indices: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.unique(dim=1)` is slow. Flattening the index is no option, since it could overflow."""
    order = torch.arange(indices.shape[1], device="cpu")
    for along in reversed(indices.unbind()):
        order = order[along[order].argsort(stable=True)]
    ordered = indices[:, order]
    first = torch.ones_like(order, dtype=torch.bool)
    first[1:] = (ordered[:, 1:] != ordered[:, :-1]).any(0)
    return ordered[:, first], torch.empty_like(order).scatter_(0, order, first.cumsum(0) - 1)


def _summed(values: Tensor, slots: Tensor, count: int) -> Tensor:
    """Duplicates are added in full precision and rounded once: in bfloat16 a sum of ones would stop at 256."""
    if len(slots) == count == 1:
        return values
    wide = widened(values)
    return wide.new_zeros((count, *values.shape[1:])).index_add_(0, slots, wide).to(values.dtype)


def _decompressed(layout: torch.layout, pointers: Tensor, plain: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    batch, stored = pointers.shape[:-1], plain.shape[-1]
    counts = pointers.diff().long()
    if pointers[..., 0].any() or (pointers[..., -1] != stored).any():
        raise RuntimeError("its pointers do not span its entries")
    line = torch.arange(counts.numel(), device="cpu").repeat_interleave(counts.flatten())
    *batches, line = torch.unravel_index(line, counts.shape) if len(line) else (line,) * counts.dim()
    across, values = plain.flatten().long(), values.flatten(0, len(batch))
    rows, columns = (line, across) if layout in BY_ROW else (across, line)
    if layout in (torch.sparse_csr, torch.sparse_csc):
        return torch.stack([*batches, rows, columns]), values
    height, width = values.shape[1:3]
    down, right = torch.arange(height, device="cpu")[:, None], torch.arange(width, device="cpu")
    *batches, rows, columns = (along[:, None, None] for along in (*batches, rows, columns))
    spread = torch.broadcast_tensors(*batches, rows * height + down, columns * width + right)
    return torch.stack(spread).flatten(1), values.flatten(0, 2)
