"""Linear sketches: the sketch of a sum is the sum of the sketches, whatever the layout and the order of entries."""

from collections.abc import Iterator
from functools import cache, lru_cache

import torch
from torch import Tensor

from rig.sparse.boxes import Box

PROJECTIONS = 4  # a single projection cannot tell a dropped row from rounding
NOTHING: list[float | None] = [0.0] * (PROJECTIONS + 1)  # the sketch of zeros
BITS = 12
_LARGEST_ROW = 1 << 13
_LONGEST_CACHED = 1 << 16
_CHUNK = 1 << 22  # elements converted at a time, and the most rows or columns that have weights at a time
_CPU_CHUNK = 1 << 18  # a converted block of this size stays in the cache, and is reused by the allocator
_LARGEST_BLOCK = 1 << 28  # elements; cuBLAS takes no length of 2**31 or more


def sketch(tensor: Tensor, box: Box | None = None, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """`PROJECTIONS` pseudo-random projections of a dense or COO tensor, then the sum of its stored values' squares.

    Each projection is about as large as the norm. It is computed on the tensor's device, without synchronising,
    and at least in `dtype`. With a `box`, the tensor is that part of a larger one, and the parts' sketches add up to
    the sketch of the whole.
    """
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_sparse:
        if tensor.sparse_dim() != 1:
            raise ValueError("only a COO tensor that is sparse in its rows alone can be sketched")
        values, rows = tensor._values(), tensor._indices()[0]
    else:
        values, rows = tensor if tensor.dim() else tensor[None], None
    if values.numel() == 0:
        return torch.zeros(PROJECTIONS + 1, device=values.device)
    columns = None
    if box is not None and box.key:
        if box.flat:
            return torch.stack([sketch(*each, dtype=dtype) for each in box.as_matrices(values)]).sum(0)
        rows = box.indices(0, values.device) if rows is None else box.rows(rows)
        columns = None if box.sizes[1:] == box.shape[1:] else box.columns(values.device)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
        columns = None if columns is None else torch.stack([2 * columns, 2 * columns + 1], 1).flatten()
    sums = list(_block_sums(values.reshape(values.shape[0], -1), rows, columns, dtype))
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum(0, dtype=torch.float64)


def sketch_as_dense(tensor: Tensor) -> Tensor:
    """The sketch, in float64, that a coalesced COO tensor with any number of sparse dimensions would have if dense."""
    if tensor.sparse_dim() == 1:
        return sketch(tensor, dtype=torch.float64)
    if not tensor.sparse_dim() or not tensor.values().numel():  # the values are the whole tensor, or there are none
        return sketch(tensor.values().sum(0), dtype=torch.float64)
    values, (rows, *others) = tensor.values(), tensor.indices()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(len(rows), -1)
    width, starts = values.shape[1], torch.zeros_like(rows)
    for indices, length in zip(others, tensor.shape[1:], strict=False):
        starts = starts * length + indices
    total, height = values.new_zeros(PROJECTIONS + 1, dtype=torch.float64), max(1, _CHUNK // width)
    for own_rows, own_starts, block in zip(*(each.split(height) for each in (rows, starts, values)), strict=True):
        columns = own_starts[:, None] * width + torch.arange(width, device=values.device)
        terms = block.double()[..., None] * index_weights(columns.flatten(), 1).view(len(block), width, PROJECTIONS)
        total[:-1] += (terms.sum(1) * index_weights(own_rows, 0)).sum(0)
        total[-1] += block.double().square().sum()
    return total


def project(tensor: Tensor) -> Tensor:
    """Replace the last dimension of a dense tensor by projections, and more dimensions while a row stays large.

    A position's weight does not depend on the length of its dimension, so padding with zeros changes nothing.
    """
    values = (tensor if tensor.dim() > 1 else tensor[:, None]).detach().float()
    weights = _range_weights(0, values.shape[-1], 1, values.device)
    values = values @ weights if _is_exact(values.device) else (values.double() @ weights.double()).float()
    while values.dim() > 2 and values[0].numel() > _LARGEST_ROW:
        values = (values * _range_weights(0, values.shape[-2], values.dim(), values.device)).sum(-2)
    return values


def project_rows(values: Tensor, first_column: int) -> Tensor:
    """The projections of each row of a matrix of float32 or float64."""
    weights = _range_weights(0, first_column + values.shape[1], 1, values.device)[first_column:]
    values = values if values.dtype is torch.float64 or _is_exact(values.device) else values.double()
    return weights.t().to(values.dtype).mm(values.t()).t()  # three times as quick as `values @ weights`


def sums(values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """As `sketch`, of a real matrix whose rows and columns have these ids."""
    dtype = torch.float64 if values.is_cpu else torch.float32
    return torch.stack(list(_block_sums(values, rows, columns, dtype))).sum(0, dtype=torch.float64)


def _block_sums(values: Tensor, rows: Tensor | None, columns: Tensor | None, dtype: torch.dtype) -> Iterator[Tensor]:
    """`rows` and `columns` are the values' indices. A block is whole rows or a part of one row, so it is contiguous."""
    dtype = dtype if values.dtype != torch.float64 and _is_exact(values.device) else torch.float64
    length, width = values.shape
    size = _LARGEST_BLOCK if values.dtype == dtype else min(_CHUNK, _CPU_CHUNK) if values.is_cpu else _CHUNK
    height = 1 if width > _CHUNK else min(_CHUNK, max(1, size // width))
    for left in range(0, width, _CHUNK):
        right = min(left + _CHUNK, width)
        by_column = (
            _range_weights(left, right, 1, values.device) if columns is None else index_weights(columns[left:right], 1)
        )
        for top in range(0, length, height):
            bottom = min(top + height, length)
            by_row = (
                _range_weights(top, bottom, 0, values.device) if rows is None else index_weights(rows[top:bottom], 0)
            )
            block = values if length <= height and width <= _CHUNK else values[top:bottom, left : left + _CHUNK]
            yield _sums(*(each if each.dtype == dtype else each.to(dtype) for each in (block, by_row, by_column)))


def _sums(values: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    flat = values.reshape(-1)
    return torch.cat([by_row.t().mm(values).mm(by_column).diagonal(), flat.dot(flat).view(1)])


def _is_exact(device: torch.device) -> bool:
    """Whether a float32 product keeps its precision: users can trade that for speed."""
    if torch.is_autocast_enabled(device.type):
        return False
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def _range_weights(start: int, stop: int, axis: int, device: torch.device) -> Tensor:
    if start == 0 and stop <= _LONGEST_CACHED:
        return _cached_weights(stop, axis, device)
    return index_weights(torch.arange(start, stop, device=device), axis)


@lru_cache(maxsize=64)
def _cached_weights(length: int, axis: int, device: torch.device) -> Tensor:
    return index_weights(torch.arange(length, device=device), axis)


def index_weights(indices: Tensor, axis: int) -> Tensor:
    """From two short tables, one for the low bits and one for the rest, so that no table grows with the tensor."""
    low, high = tables(axis, indices.device)
    mask, rest = (1 << BITS) - 1, indices >> BITS
    return _rows(low, indices & mask).mul_(_rows(high, (rest ^ (rest >> BITS)) & mask))


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """A row is taken as one element of 16 bytes, which is several times as quick."""
    return table.view(torch.complex128).view(-1).index_select(0, indices).view(table.dtype).view(-1, PROJECTIONS)


@cache
def tables(axis: int, device: torch.device) -> tuple[Tensor, ...]:
    """Magnitudes near 1 with random signs, so that every entry affects the sketch."""
    generator = torch.Generator().manual_seed(axis)
    draws = torch.rand(2, 1 << BITS, PROJECTIONS, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    return tuple(torch.copysign(0.75 + draw.abs(), draw).to(device) for draw in draws)
