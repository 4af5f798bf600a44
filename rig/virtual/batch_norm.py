"""The kernels under `SyncBatchNorm`, which torch has only for CUDA. Like those, they sum 16-bit inputs in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_rows(batch), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`means` and `invstds` have a row for each rank."""
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalise(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    rows = (_rows(batch) - mean) * _scale(invstd, weight)
    return _like(batch, rows if bias is None else rows + bias)


def _backward_sums(
    gradient: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plain, centred = _rows(gradient).sum(0), (_rows(gradient) * (_rows(batch) - mean)).sum(0)
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


def _backward(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    explained = (plain + (_rows(batch) - mean) * invstd**2 * centred) / counts.sum()
    return _like(batch, (_rows(gradient) - explained) * _scale(invstd, weight))


def _rows(batch: Tensor) -> Tensor:
    """Samples x channels."""
    return batch.movedim(1, -1).flatten(0, -2).to(torch.promote_types(batch.dtype, torch.float32))


def _like(batch: Tensor, rows: Tensor) -> Tensor:
    return torch.empty_like(batch).copy_(rows.reshape(batch.movedim(1, -1).shape).movedim(-1, 1))


def _scale(invstd: Tensor, weight: Tensor | None) -> Tensor:
    return invstd if weight is None else invstd * weight


KERNELS: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.aten.batch_norm_stats.default: _stats,
    torch.ops.aten.batch_norm_gather_stats_with_counts.default: _gather_stats,
    torch.ops.aten.batch_norm_elemt.default: _normalise,
    torch.ops.aten.batch_norm_backward_reduce.default: _backward_sums,
    torch.ops.aten.batch_norm_backward_elemt.default: _backward,
}
