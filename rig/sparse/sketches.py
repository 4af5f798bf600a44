"""Linear sketches: the sketch of a sum is the sum of the sketches, whatever the layout and the order of entries."""

from functools import cache, lru_cache

import torch
from torch import Tensor

PROJECTIONS = 4  # one cannot tell a dropped row from rounding
_PRIMES = (4093, 4099)
_LONGEST_CACHED = 1 << 16
_CHUNK = 1 << 22  # elements converted at a time


def sketch(tensor: Tensor) -> Tensor:
    """`PROJECTIONS` pseudo-random projections of a dense or COO tensor, then the norm of its stored values.

    Each projection is about as large as the norm. It is computed on the tensor's device, and waits for nothing.
    """
    tensor = tensor.detach()
    if tensor.is_sparse:
        if tensor.sparse_dim() != 1:
            raise ValueError("only a COO tensor that is sparse in its rows alone can be sketched")
        values, by_row = tensor._values(), _weights(tensor._indices()[0], 0)
    else:
        values = tensor if tensor.dim() else tensor[None]
        by_row = _leading_weights(len(values), 0, values.device)
    if values.numel() == 0:
        return torch.zeros(PROJECTIONS + 1, device=values.device)
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(len(values), -1)
    dtype = torch.float32 if values.dtype != torch.float64 and _is_exact(values.device) else torch.float64
    by_column, by_row = _leading_weights(values.shape[1], 1, values.device).to(dtype), by_row.to(dtype)
    height = len(values) if values.dtype == dtype else max(1, _CHUNK // values.shape[1])
    chunks = [values] if height >= len(values) else values.split(height)
    totals = [
        _sums(chunk.to(dtype), by_row[i * height : (i + 1) * height], by_column) for i, chunk in enumerate(chunks)
    ]
    total = totals[0] if len(totals) == 1 else torch.stack(totals).sum(0)
    total[-1].sqrt_()
    return total


def _sums(values: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    flat = values.reshape(-1)
    return torch.cat([((by_row.t() @ values) * by_column.t()).sum(1), torch.dot(flat, flat)[None]])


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
    """From two short tables of coprime lengths, so that no table grows with the tensor."""
    first, second = _tables(axis, indices.device)
    return first.index_select(0, indices % _PRIMES[0]) * second.index_select(0, indices % _PRIMES[1])


@cache
def _tables(axis: int, device: torch.device) -> tuple[Tensor, ...]:
    """Magnitudes near 1 with random signs, so that no entry can hide behind a small weight."""
    generator = torch.Generator().manual_seed(axis)
    draws = (torch.rand(n, PROJECTIONS, generator=generator, dtype=torch.float32, device="cpu") - 0.5 for n in _PRIMES)
    return tuple(torch.copysign(0.75 + draw.abs(), draw).to(device) for draw in draws)
