"""Where NCCL differs from gloo, on which it runs here. The errors are those of torch's ProcessGroupNCCL.cpp."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_map

from rig.patching import Function
from rig.virtual.state import NotEmulated
from rig.virtual.tags import on_gpu, tag_of, tensors_in

_MISSING_DTYPES = {torch.int16: "Short", torch.uint16: "UInt16", torch.uint32: "UInt32", torch.uint64: "UInt64"}
_NEED_CONTIGUOUS = ("allreduce_", "broadcast_", "reduce_", "_allgather_base_")
_REDUCTIONS = {number.value: name for name, number in dist.ReduceOp.RedOpType.__members__.items()}


def check(name: str, args: Any, tensors: list[Tensor]) -> None:
    """Raise what NCCL would for the c10d operator `name`."""
    if name == "recv_any_source_":
        raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")
    if any(tensor.layout is not torch.strided for tensor in tensors):
        if name == "allreduce_":
            raise RuntimeError(
                "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead."
            )
        raise ValueError("Tensors must be CUDA and dense")
    if name in _NEED_CONTIGUOUS and not all(map(_is_contiguous, tensors)):
        raise ValueError("Tensors must be contiguous")
    if name in ("send", "recv_") and not all(map(_has_no_gaps, tensors)):
        raise ValueError("Tensors for P2P must be non-overlapping and dense")
    dtypes = {tensor.dtype for tensor in tensors}
    for dtype in dtypes & _MISSING_DTYPES.keys():
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {_MISSING_DTYPES[dtype]}")
    reduction = next((_REDUCTIONS[value.op()] for value in args if is_boxed(value, "ReduceOp")), None)
    if reduction in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    if reduction == "AVG" and torch.bool in dtypes:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if reduction == "PREMUL_SUM":
        raise NotEmulated("virtual GPUs run NCCL on gloo, which has no ReduceOp.PREMUL_SUM for this call")


def premultiplies(args: Any) -> bool:
    """Whether these arguments of a process group's method ask for a PREMUL_SUM on a GPU."""
    reduction = getattr(args[-1], "reduceOp", None) if args else None
    if reduction is None or reduction.__getstate__()[1] is None:
        return False
    return all(on_gpu(tag_of(tensor)) for tensor in tensors_in(args))


def multiply_and_sum(name: str, reduce: Function, rank: int, *args: Any) -> Any:
    *outputs, inputs, options = args
    factor = options.reduceOp.__getstate__()[1]
    if not all(tensor.is_floating_point() for tensor in tensors_in([inputs])):
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    if outputs or (name == "reduce" and options.rootRank != rank):
        inputs = tree_map(torch.clone, inputs)  # NCCL only reads these
    for tensor in tensors_in([inputs]):
        tensor.detach().mul_(factor.reshape(()) if isinstance(factor, Tensor) else factor)
    options.reduceOp = dist.ReduceOp.SUM
    try:
        return reduce(*outputs, inputs, options)
    finally:
        options.reduceOp = torch._C._distributed_c10d._make_nccl_premul_sum(factor)


def replacement(name: str, args: Any) -> Function | None:
    """What runs in place of a c10d operator that NCCL takes and gloo may not."""
    if name == "allgather_" and len({tensor.shape for tensor in args[0][0]}) > 1:
        return _gather_unevenly
    return _exchange_lists if name == "alltoall_" else None


def _exchange_lists(outputs: list[Tensor], inputs: list[Tensor], group: Any, *_: Any) -> Any:
    """Gloo takes lists only of equal sizes, and in torch 2.11 not at all. It takes one tensor with any splits."""
    wanted, given = ([tensor.numel() for tensor in tensors] for tensors in (outputs, inputs))
    received, sent = outputs[0].new_empty(sum(wanted)), torch.cat([tensor.reshape(-1) for tensor in inputs])
    work = torch.ops.c10d.alltoall_base_(received, sent, group, wanted, given)

    def unpack() -> None:
        for tensor, part in zip(outputs, received.split(wanted), strict=True):
            tensor.copy_(part.view(tensor.shape))

    return outputs, _after([work], outputs, unpack)


def _gather_unevenly(outputs: list[list[Tensor]], inputs: list[Tensor], group: Any, *_: Any) -> Any:
    """Gloo wants equal sizes. NCCL takes any, by one broadcast from each rank."""
    outputs[0][dist.ProcessGroup.unbox(group).rank()].copy_(inputs[0])
    works = [torch.ops.c10d.broadcast_([tensor], group, root, 0)[1] for root, tensor in enumerate(outputs[0])]
    return outputs, _after(works, outputs[0])


def _after(works: list[Any], result: list[Tensor], finish: Callable[[], None] = lambda: None) -> Any:
    """One piece of work for all of these. Waiting here instead could deadlock a caller that asked for `async_op`."""
    futures = [dist.Work.unbox(work).get_future() for work in works]

    def when_done(_: object) -> list[Tensor]:
        for future in futures:
            future.wait()  # raises its error
        with torch.inference_mode():  # this is gloo's thread, and the tensors may be of any kind
            finish()
        return result

    return _create_work_from_future(torch.futures.collect_all(futures).then(when_done)).boxed()


def is_boxed(value: object, kind: str) -> bool:
    return isinstance(value, torch.ScriptObject) and value._type().name() == kind  # type: ignore[attr-defined]


def _is_contiguous(tensor: Tensor) -> bool:
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return any(tensor.is_contiguous(memory_format=each) for each in formats)


def _has_no_gaps(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
