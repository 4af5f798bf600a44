"""Translates a call of any of torch's lookups and sparse products into a `Lookup` or a `Product`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rig import devices
from rig.hooks import frames
from rig.hooks.model_tensors import coarsest
from rig.replay.exact_kernels import Lookup, Product
from rig.sparse.invariants import violation
from rig.sparse.layouts import is_sparse

_KERNELS = {
    torch.embedding: ("weight", "input", "padding_idx", "scale_grad_by_freq", "sparse"),
    torch.embedding_bag: (
        *("weight", "input", "offsets", "scale_grad_by_freq", "mode", "sparse"),
        *("per_sample_weights", "include_last_offset", "padding_idx"),
    ),
}
_PRODUCTS = {"mm", "spmm", "dsmm", "matmul", "__matmul__", "_sparse_mm", "mv", "addmm", "_sparse_addmm", "linear"}
_UNSUPPORTED_PRODUCTS = {"bmm", "smm", "hspmm", "sspaddmm", "sparse_sampled_addmm", "addmv"}

Recompute = Callable[[dict[str, Tensor]], Any]


@dataclass
class Operand:
    tensor: Tensor
    what: str
    as_rows: Callable[[Tensor], Tensor]  # reshapes its gradient to the rows that `exact_kernels` uses


@dataclass
class Call:
    kind: str
    exact: Lookup | Product
    subject: Tensor  # the table, or the sparse matrix
    output: Tensor
    as_rows: Callable[[Tensor], Tensor]
    operands: dict[str, Operand]
    recompute: Recompute  # runs the operation with these operands replaced
    where: str | None = field(default_factory=frames.caller)

    def __post_init__(self) -> None:
        self.operands = {key: each for key, each in self.operands.items() if each.tensor.requires_grad}
        self.dtype = coarsest(self.subject.dtype, self.output.dtype)


def parser_for(func: Any) -> Callable[..., Call | None] | None:
    if func in _KERNELS:
        return _parse_kernel
    name = getattr(func, "__name__", "")
    return _parse_product if name in _PRODUCTS or name in _UNSUPPORTED_PRODUCTS else None


def parse_lookup(given: dict[str, Any], bagged: bool, output: Tensor, recompute: Recompute) -> Call:
    with devices.current.suspended(), torch.no_grad():
        weight, exact = given["weight"], Lookup(given, bagged)
        operands, width = {"weight": Operand(weight, "gradient", lambda rows: rows)}, weight.shape[1]
        if (factors := given.get("per_sample_weights")) is not None:
            what = "gradient of per_sample_weights"
            operands["per_sample_weights"] = Operand(factors, what, lambda each: each.reshape(-1, 1))
        return Call("lookup", exact, weight, output, lambda each: each.reshape(-1, width), operands, recompute)


def parse_module(module: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], output: Tensor) -> Call:
    positional = dict(zip(("input", "offsets", "per_sample_weights"), args, strict=False))
    settings = ("weight", "padding_idx", "scale_grad_by_freq", "mode", "include_last_offset")
    given = {key: getattr(module, key) for key in settings if hasattr(module, key)} | positional | kwargs

    def recompute(replaced: dict[str, Tensor]) -> Any:
        weight, module._parameters["weight"] = module.weight, replaced.get("weight", module.weight)
        try:
            return _call(forward, positional, kwargs, replaced)
        finally:
            module._parameters["weight"] = weight

    return parse_lookup(given, isinstance(module, nn.EmbeddingBag), output, recompute)


def _parse_kernel(func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Call:
    positional = dict(zip(_KERNELS[func], args, strict=False))
    given = {"input": kwargs.get("indices"), **positional, **kwargs}
    if func is torch.embedding:
        given["padding_idx"] = None if given.get("padding_idx", -1) == -1 else given["padding_idx"]
        return parse_lookup(given, False, output, lambda replaced: _call(func, positional, kwargs, replaced))
    given["mode"] = ("sum", "mean", "max")[given.get("mode", 0)]
    return parse_lookup(given, True, output[0], lambda replaced: _call(func, positional, kwargs, replaced)[0])


def _call(func: Any, positional: dict[str, Any], keywords: dict[str, Any], replaced: dict[str, Tensor]) -> Any:
    args = [replaced.get(key, value) for key, value in positional.items()]
    return func(*args, **{key: replaced.get(key, value) for key, value in keywords.items()})


def _parse_product(func: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> Call | None:
    """Expresses every product as sparse @ dense. For dense @ sparse it transposes everything."""
    name, device = func.__name__, output.device.type
    with devices.current.suspended(), torch.no_grad():
        if not any(isinstance(each, Tensor) and is_sparse(each) for each in (*args, *kwargs.values())):
            return None
        first, linear = int("addmm" in name), name == "linear"
        left, right = args[first : first + 2]
        reduce = kwargs.get("reduce", args[2] if name == "_sparse_mm" and len(args) > 2 else "sum")
        flipped = is_sparse(right)
        if name not in _PRODUCTS or is_sparse(left) == flipped or reduce not in ("sum", "mean"):
            raise NotImplementedError("it covers sums and means in products of one sparse and one dense matrix")
        sparse, dense = (right, left) if flipped else (left, right)
        if dense.dim() > 2 or sparse.dim() != 2 or sparse.dense_dim() or sparse.is_complex():
            raise NotImplementedError("it covers no batched, hybrid or complex product")
        if violation(sparse):  # the gradient checks report it
            return None

        as_rows = partial(_as_matrix, flipped)
        of_sparse, of_dense = partial(_as_matrix, flipped and not linear), partial(_as_matrix, flipped or linear)
        added = args[0] if first else kwargs.get("bias", args[2] if len(args) > 2 else None) if linear else None
        added = None if added is None else as_rows(added.expand(output.shape))
        scales = kwargs.get("alpha", 1), kwargs.get("beta", 1)
        exact = Product(of_sparse(sparse.detach()), of_dense(dense), added, *scales, mean=reduce == "mean")
        keys = [*["added"] * first, *(("dense", "sparse") if flipped else ("sparse", "dense")), "third"]
        positional, dtype = dict(zip(keys, args, strict=False)), output.dtype

        def recompute(replaced: dict[str, Tensor]) -> Any:
            with torch.autocast(device, dtype) if dtype != dense.dtype else nullcontext():
                return _call(func, positional, kwargs, replaced)

        operands = {
            "sparse": Operand(sparse, "gradient", lambda each: exact.at_entries(of_sparse(each))),
            "dense": Operand(dense, "gradient of the dense operand", of_dense),
        }
        return Call("sparse product", exact, sparse, output, as_rows, operands, recompute)


def _as_matrix(transpose: bool, tensor: Tensor) -> Tensor:
    return tensor[:, None] if tensor.dim() == 1 else tensor.t() if transpose else tensor
