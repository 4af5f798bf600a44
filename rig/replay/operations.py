"""Reads a call of one of torch's many lookups and sparse products as one of the two forms that `exact` has."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rig import virtual
from rig.hooks import frames
from rig.replay.exact import Lookup, Product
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
_OTHER_PRODUCTS = {"bmm", "smm", "hspmm", "sspaddmm", "sparse_sampled_addmm", "addmv"}

Again = Callable[[dict[str, Tensor]], Any]


@dataclass
class Operand:
    tensor: Tensor
    what: str
    as_rows: Callable[[Tensor], Tensor]  # lays its gradient out as `exact` does


@dataclass
class Call:
    kind: str
    exact: Lookup | Product
    subject: Tensor  # the table, or the sparse matrix
    output: Tensor
    as_rows: Callable[[Tensor], Tensor]
    operands: dict[str, Operand]
    again: Again  # runs the operation with these operands replaced
    where: str | None = field(default_factory=frames.caller)

    def __post_init__(self) -> None:
        self.operands = {key: each for key, each in self.operands.items() if each.tensor.requires_grad}
        self.dtype = max(self.subject.dtype, self.output.dtype, key=lambda dtype: torch.finfo(dtype).eps)


def describer(func: Any) -> Callable[..., Call | None] | None:
    if func in _KERNELS:
        return _of_kernel
    name = getattr(func, "__name__", "")
    return _of_product if name in _PRODUCTS or name in _OTHER_PRODUCTS else None


def of_lookup(given: dict[str, Any], bagged: bool, output: Tensor, again: Again) -> Call:
    with virtual.suspended(), torch.no_grad():
        weight, exact = given["weight"], Lookup(given, bagged)
        operands, width = {"weight": Operand(weight, "gradient", lambda rows: rows)}, weight.shape[1]
        if (factors := given.get("per_sample_weights")) is not None:
            what = "gradient of per_sample_weights"
            operands["per_sample_weights"] = Operand(factors, what, lambda each: each.reshape(-1, 1))
        return Call("lookup", exact, weight, output, lambda each: each.reshape(-1, width), operands, again)


def of_module(module: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], output: Tensor) -> Call:
    positional = dict(zip(("input", "offsets", "per_sample_weights"), args, strict=False))
    settings = ("weight", "padding_idx", "scale_grad_by_freq", "mode", "include_last_offset")
    given = {key: getattr(module, key) for key in settings if hasattr(module, key)} | positional | kwargs

    def again(own: dict[str, Tensor]) -> Any:
        weight, module._parameters["weight"] = module.weight, own.get("weight", module.weight)
        try:
            return _call(forward, positional, kwargs, own)
        finally:
            module._parameters["weight"] = weight

    return of_lookup(given, isinstance(module, nn.EmbeddingBag), output, again)


def _of_kernel(func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Call:
    positional = dict(zip(_KERNELS[func], args, strict=False))
    given = {"input": kwargs.get("indices"), **positional, **kwargs}
    if func is torch.embedding:
        given["padding_idx"] = None if given.get("padding_idx", -1) == -1 else given["padding_idx"]
        return of_lookup(given, False, output, lambda own: _call(func, positional, kwargs, own))
    given["mode"] = ("sum", "mean", "max")[given.get("mode", 0)]
    return of_lookup(given, True, output[0], lambda own: _call(func, positional, kwargs, own)[0])


def _call(func: Any, positional: dict[str, Any], keywords: dict[str, Any], own: dict[str, Tensor]) -> Any:
    args = [own.get(key, value) for key, value in positional.items()]
    return func(*args, **{key: own.get(key, value) for key, value in keywords.items()})


def _of_product(func: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> Call | None:
    """Every form is turned into sparse @ dense: the transpose of dense @ sparse is one."""
    name, device = func.__name__, output.device.type
    with virtual.suspended(), torch.no_grad():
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
        if violation(sparse):  # the gradient family reports it
            return None

        def turned(wanted: bool) -> Callable[[Tensor], Tensor]:
            return lambda each: each[:, None] if each.dim() == 1 else each.t() if wanted else each

        as_rows, of_sparse, of_dense = turned(flipped), turned(flipped and not linear), turned(flipped or linear)
        added = args[0] if first else kwargs.get("bias", args[2] if len(args) > 2 else None) if linear else None
        added = None if added is None else as_rows(added.expand(output.shape))
        scales = kwargs.get("alpha", 1), kwargs.get("beta", 1)
        exact = Product(of_sparse(sparse.detach()), of_dense(dense), added, *scales, mean=reduce == "mean")
        keys = [*["added"] * first, *(("dense", "sparse") if flipped else ("sparse", "dense")), "third"]
        positional, dtype = dict(zip(keys, args, strict=False)), output.dtype

        def again(own: dict[str, Tensor]) -> Any:
            with torch.autocast(device, dtype) if dtype != dense.dtype else nullcontext():
                return _call(func, positional, kwargs, own)

        operands = {
            "sparse": Operand(sparse, "gradient", lambda each: exact.at_entries(of_sparse(each))),
            "dense": Operand(dense, "gradient of the dense operand", of_dense),
        }
        return Call("sparse product", exact, sparse, output, as_rows, operands, again)
