"""Crashes of an operation whose operands differ in device, dtype or size."""

import re
from collections.abc import Iterator

from rig.checks.crashes.context import CrashContext
from rig.checks.findings import RawFinding
from rig.store.events import TensorInfo

_DEVICES = (
    r"same device|different (devices|from other tensors)|on device:? c|expected device|to be a? ?CUDA|is on (cpu|cuda)"
)
_DTYPES = r"expected scalar type|same (d|data )?type|expected dtype|to have type"
_SIZES = r"size|shape|dim"


def explain(context: CrashContext) -> Iterator[RawFinding]:
    split = list(_split_operand(context))
    yield from split
    if context.says(_DEVICES):
        yield from _misplaced(context)
    elif split:  # the sizes were checked first, and the devices would have failed next
        misplaced = _on_other_devices(context.on_line, context)
        yield from (_unmoved(tensor, context) for tensor in misplaced if tensor.role == "attribute")
    elif context.says(_DTYPES):
        yield from _uncast(context)
    elif context.says(_SIZES):
        yield from _too_small(context)


def _on_other_devices(tensors: list[TensorInfo], context: CrashContext) -> list[TensorInfo]:
    """torch accepts a CPU scalar with operands on any device."""
    away = [tensor for tensor in tensors if tensor.device != context.device]
    return [tensor for tensor in away if tensor.shape or tensor.device != "cpu"]


def _misplaced(context: CrashContext) -> Iterator[RawFinding]:
    for parameter in context.state.updating.parameters if context.state.updating else ():
        for key, device in parameter.misplaced_state.items():
            message = f"The optimizer's `{key}` for {parameter.name} is on {device}, and the parameter is not."
            yield RawFinding("placement.optimizer-state", message, parameter.name)
            return
    on_line = _on_other_devices(context.on_line, context)
    in_reach = [each for each in _on_other_devices(context.operands, context) if each.device in context.error.message]
    # A misplaced tensor on the line may have been computed from a misplaced attribute.
    for candidates in (on_line, in_reach):
        if attributes := [tensor for tensor in candidates if tensor.role == "attribute"]:
            yield _unmoved(attributes[0], context)
            return
    tensor = next(iter(on_line + in_reach), None)
    if tensor is None:
        message = f"An operation on {context.device} got a tensor from another device."
        yield RawFinding("placement.wrong-device", message)
    elif tensor.role == "parameter" and tensor.layout != "dense":
        message = f"{tensor.name} is a {tensor.layout} parameter, and `.to()` left it on {tensor.device}."
        yield RawFinding("placement.sparse-parameter", message, tensor.name)
    else:
        message = f"{tensor.name} is on {tensor.device}, and is used on {context.device}."
        yield RawFinding("placement.wrong-device", message, tensor.name, severity="error")


def _unmoved(tensor: TensorInfo, context: CrashContext) -> RawFinding:
    user = "the model" if context.error.replica is None else f"replica {context.error.replica}"
    return _unregistered(tensor, f"it stayed on {tensor.device}, while {user} runs on {context.device}")


def _uncast(context: CrashContext) -> Iterator[RawFinding]:
    weights = {tensor.dtype for tensor in context.tensors if tensor.role == "parameter"}
    for tensor in context.on_line:
        if tensor.role == "attribute" and "float" in tensor.dtype and weights and tensor.dtype not in weights:
            yield _unregistered(tensor, f"it stayed {tensor.dtype}, while the weights are {', '.join(sorted(weights))}")
            return


def _too_small(context: CrashContext) -> Iterator[RawFinding]:
    named = {int(number) for number in re.findall(r"\d+", context.error.message)}
    for matrix in (each for each in context.on_line if each.layout != "dense" and len(each.shape) == 2):
        rows = (each.shape[0] for each in context.on_line if each.layout == "dense" and each.shape)
        if needed := next(
            (each for each in rows if each > (size := min(matrix.shape)) and {each, size} <= named), None
        ):
            message = (
                f"{matrix.name} is {matrix.shape[0]} x {matrix.shape[1]}, and the other operand has {needed} rows."
            )
            yield RawFinding("placement.sparse-size", message, matrix.name)
            return


def _unregistered(tensor: TensorInfo, consequence: str) -> RawFinding:
    kind = "tensor" if tensor.layout == "dense" else f"{tensor.layout} tensor"
    message = f"{tensor.name} is a {kind} that is neither a parameter nor a buffer of the model, so {consequence}."
    case = "If it is trained" if tensor.trainable else None
    return RawFinding("placement.unregistered-tensor", message, tensor.name, case=case)


def _split_operand(context: CrashContext) -> Iterator[RawFinding]:
    """torch's message names two sizes: that of the matrix and the whole input, and that of one shard."""
    if not context.says(_SIZES) or context.says(_DEVICES):
        return
    named = {int(number) for number in re.findall(r"\d+", context.error.message)}
    for matrix in context.on_line:
        if len(matrix.shape) < 2 or (matrix.layout == "dense" and matrix.role not in ("attribute", "buffer")):
            continue
        for whole in (size for size in reversed(matrix.shape) if size in named):
            if (cut := _describe_split(context, matrix, whole, named)) is not None:
                shape = " x ".join(map(str, matrix.shape))
                message = f"The product with {matrix.name} ({shape}) contracts a dimension of size {whole}. {cut}"
                case = "Under DDP" if context.ddp_ranks else None
                yield RawFinding("placement.split-operand", message, matrix.name, case=case)
                return


def _describe_split(context: CrashContext, matrix: TensorInfo, whole: int, named: set[int]) -> str | None:
    for split in context.crash.splits:
        if split.shape[split.dim : split.dim + 1] == (whole,) and named & (set(split.sizes) - {whole}):
            sizes = ", ".join(map(str, split.sizes))
            return f"DataParallel split the input {list(split.shape)} along that dimension, into {sizes}."
    if (ranks := context.ddp_ranks) > 1:
        largest = -(-whole // ranks)
        shards = named & {whole // ranks, largest, whole % largest if largest else 0} - {0, whole}
        for tensor in context.operands:
            if tensor is not matrix and tensor.role == "other" and tensor.shape and tensor.shape[0] in shards:
                return f"This rank has only its shard of the other operand: {tensor.name} has {tensor.shape[0]} rows."
    return None
