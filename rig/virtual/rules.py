"""Which devices an operator may mix, and where its result lands. The errors are worded as torch words them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rig.virtual.tags import CPU, device_name, on_gpu, tag_of, tensors_in

Arguments = dict[str, Any]
Rule = Callable[[OpOverload, Arguments], int | None]


def rule_for(op: OpOverload) -> Rule:
    return _RULES.get(op.overloadpacket.__name__, same_device) if op.namespace == "aten" else same_device


def same_device(op: OpOverload, arguments: Arguments) -> int | None:
    """All operands share a device, except for CPU scalars that are only read."""
    common = None
    saw_scalar = False
    for name, tensor in _operands(arguments):
        tag = tag_of(tensor)
        if tag is None or tag == common:
            continue
        if tag == CPU and tensor.dim() == 0 and name not in written_arguments(op):
            saw_scalar = True
        elif common is None:
            common = tag
        else:
            raise _mixed_devices(op, name, tag, common)
    if common is None and saw_scalar and all(tag_of(tensor) == CPU for _, tensor in _operands(arguments)):
        return CPU
    return common


def written_arguments(op: OpOverload) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def _operands(arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            for tensor in tensors_in(value):
                yield name, tensor


def _mixed_devices(op: OpOverload, argument: str, found: int, common: int) -> RuntimeError:
    start = "Expected all tensors to be on the same device, but"
    name = op.overloadpacket.__name__
    if torch.Tag.pointwise in op.tags or name.startswith("_foreach_"):
        first, second = (found, common) if common == CPU else (common, found)
        return RuntimeError(f"{start} found at least two devices, {device_name(first)} and {device_name(second)}!")
    return RuntimeError(
        f"{start} got {argument} is on {device_name(found)}, different from other tensors on {device_name(common)} "
        f"(when checking argument in method wrapper_CUDA_{op._schema.overload_name}_{name})"
    )


def _without(arguments: Arguments, names: Iterable[str]) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in names}


def _any_devices(op: OpOverload, arguments: Arguments) -> int | None:
    """The result is where the first operand is; an untagged destination goes where its source is."""
    return next((tag for _, tensor in _operands(arguments) if (tag := tag_of(tensor)) is not None), None)


def _no_result(op: OpOverload, arguments: Arguments) -> None:
    return None


def _indexing(op: OpOverload, arguments: Arguments) -> int | None:
    """Indices may stay on the CPU, and a scalar to be written may be anywhere."""
    values = arguments.get("values")
    free = ("indices", "values") if values is not None and values.dim() == 0 else ("indices",)
    device = same_device(op, _without(arguments, free))
    for index in tensors_in(arguments["indices"]):
        tag = tag_of(index)
        if on_gpu(tag) and tag != device:
            if device is not None:
                raise RuntimeError(
                    f"indices should be either on cpu or on the same device as the indexed tensor "
                    f"({device_name(device)})"
                )
            device = tag
    return device


def _packing(op: OpOverload, arguments: Arguments) -> int | None:
    lengths = arguments["lengths"]
    if (tag := tag_of(lengths)) is not None and tag != CPU:
        raise RuntimeError(
            "'lengths' argument should be a 1D CPU int64 tensor, "
            f"but got {lengths.dim()}D {device_name(tag)} Long tensor"
        )
    return tag_of(arguments["input"])


def foreach_devices(op: OpOverload, arguments: Arguments) -> list[int | None]:
    """A foreach operator is a loop, so each position of its lists has a device of its own."""
    rule = _any_devices if op.overloadpacket.__name__.startswith("_foreach_copy") else same_device
    arguments = _without(arguments, ["scalars"])
    lists = {name: value for name, value in arguments.items() if isinstance(value, list | tuple)}
    rows = zip(*lists.values(), strict=False)
    return [rule(op, arguments | dict(zip(lists, row, strict=True))) for row in rows]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(["copy_", "copy", "copy_sparse_to_sparse_", "fill_", "resize_as_"], _any_devices),
    **dict.fromkeys(["set_", "is_same_size", "is_set_to", "_has_same_storage_numel"], _no_result),
    **dict.fromkeys(["index", "index_put", "index_put_", "_index_put_impl_"], _indexing),
    **dict.fromkeys(["_unsafe_index", "_unsafe_index_put"], _indexing),
    "_pack_padded_sequence": _packing,
}
