"""CPU versions of kernels that torch has only for CUDA: those of `SyncBatchNorm`, and products with `out_dtype`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rig.patching import Function

aten = torch.ops.aten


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
    """Samples x channels. Like CUDA, it sums 16-bit inputs in float32."""
    return batch.movedim(1, -1).flatten(0, -2).to(torch.promote_types(batch.dtype, torch.float32))


def _like(batch: Tensor, rows: Tensor) -> Tensor:
    return torch.empty_like(batch).copy_(rows.reshape(batch.movedim(1, -1).shape).movedim(-1, 1))


def _scale(invstd: Tensor, weight: Tensor | None) -> Tensor:
    return invstd if weight is None else invstd * weight


def _multiply(plain: OpOverload, *args: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
    """The errors are those of torch's `native/cuda/Blas.cpp`. No device has a derivative for these operators."""
    *added, left, right, out_dtype = args
    if any(operand.layout is not torch.strided for operand in (*added, left, right)):
        raise NotImplementedError(f"Could not run '{plain.name()}.dtype' with sparse arguments: CUDA has no kernel.")
    if left.dtype != right.dtype:
        raise RuntimeError(f"input dtypes must be the same, but got {left.dtype} and {right.dtype}")
    if out_dtype != left.dtype and not (out_dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if not (left.is_floating_point() or left.is_complex()):
        raise NotImplementedError(f"CUDA's {plain.name()} is not implemented for {left.dtype}")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    if any(operand.dtype not in (out_dtype, left.dtype) for operand in added):
        raise RuntimeError("self dtype must match either out_dtype or the dtype of the matrices")
    result: Tensor = plain(*(operand.to(out_dtype) for operand in (*added, left, right)), **scalars)
    if out is None:
        return result
    if plain is aten.baddbmm.default and out.shape != result.shape:
        raise RuntimeError("out must have the same shape as the output")
    return out.resize_(result.shape).copy_(result)


KERNELS: dict[OpOverload, Function] = {
    overload: functools.partial(_multiply, packet.default)
    for packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
    for overload in (packet.dtype, packet.dtype_out)
} | {
    aten.batch_norm_stats.default: _stats,
    aten.batch_norm_gather_stats_with_counts.default: _gather_stats,
    aten.batch_norm_elemt.default: _normalise,
    aten.batch_norm_backward_reduce.default: _backward_sums,
    aten.batch_norm_backward_elemt.default: _backward,
}
