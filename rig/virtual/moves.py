"""Copies between devices: ``to``, ``cuda``, ``cpu``, and the functions that move their arguments by themselves."""

from typing import Any

import torch
from torch import Tensor

from rig.patching import Function
from rig.virtual.state import thread
from rig.virtual.tags import CPU, adopt, device_name, location, on_gpu, parse_device, stamp, tag_of, tensors_in


def copy_to(tensor: Tensor, device: int, **options: Any) -> Tensor:
    """A copy on ``device``, whose gradient travels back."""
    source = location(tensor)
    copy = stamp(Tensor.to(tensor, copy=True, **options), device)
    with torch._C.DisableTorchFunction():
        if copy.grad_fn is not None:
            copy.grad_fn.register_hook(lambda grads, _: _send_back(grads[0], source))
    return copy


def _send_back(grad: Tensor | None, device: int) -> tuple[Tensor] | None:
    with torch._C.DisableTorchFunction():
        return None if grad is None or tag_of(grad) == device else (copy_to(grad, device),)


def move(value: Any, device: int) -> Any:
    return copy_to(value, device) if isinstance(value, Tensor) and location(value) != device else value


def convert(tensor: Tensor, device: int, *, copy: bool = False, **options: Any) -> Tensor:
    options = {name: value for name, value in options.items() if value is not None}
    if tensor.is_meta:
        return Tensor.to(tensor, "cpu")  # raises, as there is no data to copy
    if copy or location(tensor) != device:
        return copy_to(tensor, device, **options)
    result: Tensor = Tensor.to(tensor, **options)
    return result


def to(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    target = args[0] if args else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
    names = ["device", "dtype", "non_blocking", "copy"]
    options: dict[str, Any]
    if isinstance(target, Tensor):
        device = None if target.is_meta else location(target)
        options = dict(zip(names[2:], args[1:], strict=False), dtype=target.dtype, **kwargs)
    else:
        device = parse_device(target) if isinstance(target, str | int | torch.device) else None
        options = dict(zip(names, args, strict=False), **kwargs)
    if device is None:
        return function(tensor, *args, **kwargs)
    return convert(tensor, device, **{k: v for k, v in options.items() if k not in ("device", "other", "tensor")})


def cuda(function: Function, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    tag = parse_device("cuda" if device is None else device)
    if tag is None or tag == CPU:
        raise RuntimeError("Invalid device, must be cuda device")
    return convert(tensor, tag, **options)


def cpu(function: Function, tensor: Tensor, memory_format: Any = None) -> Tensor:
    return convert(tensor, CPU, memory_format=memory_format)


def type_as(function: Function, tensor: Tensor, other: Tensor) -> Any:
    return function(tensor, other) if other.is_meta else convert(tensor, location(other), dtype=other.dtype)


def parse_to(function: Function, *args: Any, **kwargs: Any) -> Any:
    """How ``Module.to`` reads its arguments. Left alone, C++ would ask for the real accelerator or the real device."""
    if args and isinstance(args[0], Tensor) and not args[0].is_meta:
        args = (device_name(location(args[0])), args[0].dtype, *args[1:])
    elif args and isinstance(args[0], int):
        args = (f"cuda:{args[0]}", *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return function(*args, **kwargs)


def create_on(device: int, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a function that was given ``device=``."""
    outer, thread.target = thread.target, device
    try:
        result = function(*args, **{**kwargs, "device": "cpu"})
    finally:
        thread.target = outer
    for tensor in tensors_in([result]):
        stamp(tensor, device)
    return result


def build(function: Function, *args: Any, **kwargs: Any) -> Any:
    """A constructor that takes data from anywhere. Without ``device=``, it follows the values."""
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    device: int | None
    if kwargs.get("device") is not None:
        device = parse_device(kwargs["device"])
    elif not given or given[0].is_meta:
        device = None
    else:
        values = given[0] if function is Tensor.new_tensor else kwargs.get("values", given[-1])
        device = location(values) if isinstance(values, Tensor) else CPU
    if device is None:
        result = function(*args, **kwargs)
        adopt(result, CPU)  # even from a list of GPU scalars
        return result

    def moved(value: Any) -> Any:
        if on_gpu(device) and hasattr(value, "__array_interface__"):
            return value.copy() if hasattr(value, "copy") else value  # as_tensor would share numpy's memory
        return move(value, device)

    return create_on(device, function, [moved(a) for a in args], {k: moved(v) for k, v in kwargs.items()})


def copy_(function: Function, tensor: Tensor, other: Any, *args: Any, **kwargs: Any) -> Any:
    return function(tensor, _for_copying(other, tensor), *args, **kwargs)


def setitem(function: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    sliced = all(part is None or isinstance(part, int | slice | type(...)) for part in parts)
    if isinstance(value, Tensor) and (sliced or value.dim() == 0):
        value = _for_copying(value, tensor)
    return function(tensor, index, value)


def _for_copying(source: Any, destination: Tensor) -> Any:
    """Autograd sees no change of device in a copy, so its gradient would stay on the wrong one."""
    if isinstance(source, Tensor) and source.requires_grad and torch.is_grad_enabled():
        return move(source, location(destination))
    return source


def ctc_loss(function: Function, *args: Any, **kwargs: Any) -> Any:
    """It fetches its targets and lengths from any device; the kernel underneath does not."""
    device = location(args[0] if args else kwargs["log_probs"])
    return function(*(move(a, device) for a in args), **{k: move(v, device) for k, v in kwargs.items()})


def pad_packed_sequence(function: Function, *args: Any, **kwargs: Any) -> Any:
    padded, lengths = function(*args, **kwargs)
    return padded, stamp(lengths, CPU)


_BUILDERS = (
    *(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor),
    *(torch.sparse_coo_tensor, torch.sparse_compressed_tensor),
    *(torch.sparse_csr_tensor, torch.sparse_csc_tensor, torch.sparse_bsr_tensor, torch.sparse_bsc_tensor),
)

HANDLERS: dict[Any, Function] = {
    **dict.fromkeys(_BUILDERS, build),
    Tensor.to: to,
    Tensor.cuda: cuda,
    Tensor.cpu: cpu,
    Tensor.type_as: type_as,
    Tensor.copy_: copy_,
    Tensor.__setitem__: setitem,
    torch._C._nn._parse_to: parse_to,
    torch.ctc_loss: ctc_loss,
    torch.nn.functional.ctc_loss: ctc_loss,
    torch._pad_packed_sequence: pad_packed_sequence,
}
