"""Linear sketches: the sketch of a sum is the sum of the sketches, whatever the layout and the order of entries."""

from functools import cache, lru_cache

import torch
from torch import Tensor

PROJECTIONS = 4  # one cannot tell a dropped row from rounding
_BITS = 12
_LONGEST_CACHED = 1 << 16
_CHUNK = 1 << 22  # elements converted at a time


def sketch(tensor: Tensor) -> Tensor:
    """`PROJECTIONS` pseudo-random projections of a dense or COO tensor, then the sum of its stored values' squares.

    Each projection is about as large as the norm. It is computed on the tensor's device, and waits for nothing.
    """
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_sparse:
        if tensor.sparse_dim() != 1:
            raise ValueError("only a COO tensor that is sparse in its rows alone can be sketched")
        values, by_row = tensor._values(), _weights(tensor._indices()[0], 0)
    else:
        values = tensor if tensor.dim() else tensor[None]
        by_row = _leading_weights(values.shape[0], 0, values.device)
    if values.numel() == 0:
        return torch.zeros(PROJECTIONS + 1, device=values.device)
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(values.shape[0], -1)
    dtype = torch.float32 if values.dtype != torch.float64 and _is_exact(values.device) else torch.float64
    by_column = _leading_weights(values.shape[1], 1, values.device)
    if values.dtype == dtype == torch.float32:
        return _sums(values, by_row, by_column)
    height = max(1, _CHUNK // values.shape[1])
    chunks = zip(values.split(height), by_row.to(dtype).split(height), strict=True)
    return torch.stack([_sums(chunk.to(dtype), rows, by_column.to(dtype)) for chunk, rows in chunks]).sum(0)


def _sums(values: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    flat = values.reshape(-1)
    return torch.cat([by_row.t().mm(values).mm(by_column).diagonal(), flat.dot(flat).view(1)])


def _is_exact(device: torch.device) -> bool:
    """Whether a float32 product keeps its precision: users can trade that for speed."""
    if torch.is_autocast_enabled(device.type):
        return False
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def _leading_weights(length: int, axis: int, device: torch.device) -> Tensor:
    return (_cached_weights if length <= _LONGEST_CACHED else _cached_weights.__wrapped__)(length, axis, device)


@lru_cache(maxsize=64)
def _cached_weights(length: int, axis: int, device: torch.device) -> Tensor:
    return _weights(torch.arange(length, device=device), axis)


def _weights(indices: Tensor, axis: int) -> Tensor:
    """From two short tables, one for the low bits and one for the rest, so that no table grows with the tensor."""
    low, high = _tables(axis, indices.device)
    mask, rest = (1 << _BITS) - 1, indices >> _BITS
    return _rows(low, indices & mask).mul_(_rows(high, (rest ^ (rest >> _BITS)) & mask))


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """A row is taken as one element of 16 bytes, which is several times as quick."""
    return table.view(torch.complex128).view(-1).index_select(0, indices).view(table.dtype).view(-1, PROJECTIONS)


@cache
def _tables(axis: int, device: torch.device) -> tuple[Tensor, ...]:
    """Magnitudes near 1 with random signs, so that no entry can hide behind a small weight."""
    generator = torch.Generator().manual_seed(axis)
    draws = torch.rand(2, 1 << _BITS, PROJECTIONS, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    return tuple(torch.copysign(0.75 + draw.abs(), draw).to(device) for draw in draws)
