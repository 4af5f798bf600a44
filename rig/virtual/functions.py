"""Above autograd: handles the devices that Python code asks for, and reports them back."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from rig.patching import Function, Patches
from rig.virtual import attributes, autocast, generators, legacy, moves
from rig.virtual.state import process
from rig.virtual.tags import CPU, adopt, called_from_cpp, device_of, location, on_gpu, parse_device, tag_of, tensors_in

_HANDLERS = {**moves.HANDLERS, **attributes.HANDLERS, **legacy.HANDLERS}


class DeviceNames(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not process.count:  # a thread that outlived the emulation
            return func(*args, **kwargs)
        if types and any(map(_is_stand_in, types)) and torch._C._is_torch_function_enabled():
            return NotImplemented  # its own handler then runs with this mode on, and calls again with plain tensors
        if isinstance(func, OpOverload) and called_from_cpp() and not _asks_for_gpu(kwargs):
            # A subclass passes an operator on. C++ has filled in its device, and says "cpu" for every GPU.
            return func(*args, **kwargs)
        if func is Tensor.__repr__ and type(args[0]) in (Tensor, torch.nn.Parameter):
            with self:  # torch takes a mode off while it handles a call, and the printer has to see the device
                return torch._tensor_str._str(*args, **kwargs)
        if func is Tensor.__format__ and args[0].dim():
            with self:
                return object.__format__(*args)
        return call(_unwrap_property(func), args, kwargs)


@cache
def _is_stand_in(kind: type) -> bool:
    """Whether it has no values of its own, as a ShardedTensor or one of TorchRec's awaitables."""
    return not issubclass(kind, Tensor) or any(base.__name__ == "ShardedTensorBase" for base in kind.__mro__)


def _asks_for_gpu(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("device") is not None and on_gpu(parse_device(kwargs["device"]))


def _unwrap_property(function: Any) -> Any:
    """Skip a Python property laid over one of Tensor's own, which has run already and is what called us."""
    descriptor = getattr(function, "__self__", None)
    if type(descriptor) is property and descriptor is vars(Tensor).get("data"):
        return getattr(vars(torch._C.TensorBase)["data"], function.__name__)
    return function


def call(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
    device = None if inputs else CPU
    on_cpu = False
    for tensor in inputs:
        tag = tag_of(tensor)
        if tag is None and not called_from_cpp():
            adopt(tensor, tag := CPU)
        on_cpu |= tag == CPU
        if tag is not None and device in (None, CPU):
            device = tag

    pinned = kwargs.get("pin_memory")
    if pinned:
        kwargs = {**kwargs, "pin_memory": False}
    if handler := _HANDLERS.get(function):
        result = handler(function, *args, **kwargs)
    else:
        target = None if kwargs.get("device") is None else parse_device(kwargs["device"])
        if kwargs.get("generator") is not None and (inputs or target is not None or not _default_device_is_set()):
            drawn_on = device if target is None else target
            if drawn_on is not None:
                generators.check_generator(kwargs["generator"], drawn_on)
        if target is not None:
            result = moves.create_on(target, function, args, kwargs)
        elif device is None or device == CPU:
            result = function(*args, **kwargs)
        else:
            result = _call_on_gpu(function, _returning_gradients(function, args) if on_cpu else args, kwargs)

    if device is not None:
        for tensor in tensors_in([result]):
            adopt(tensor, device)
    return attributes.pin(result) if pinned else result


def _call_on_gpu(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch._C._is_any_autocast_enabled():
        return function(*args, **kwargs)
    with autocast.as_on_cuda(function):
        return function(*args, **kwargs)


def _returning_gradients(function: Function, args: Any) -> Any:
    """Autograd brings the gradient of a CPU scalar back from the GPU. It sees no GPU here, so a copy has to."""
    name = getattr(function, "__name__", "")
    if not torch.is_grad_enabled() or name in ("__set__", "backward", "grad"):
        return args
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))

    def is_learned_scalar(value: Any) -> bool:
        with torch._C.DisableTorchFunction():  # a lazy parameter refuses to give its shape
            return isinstance(value, Tensor) and value.requires_grad and value.dim() == 0 and location(value) == CPU

    return [
        moves.copy_to(value, CPU) if is_learned_scalar(value) and not (in_place and position == 0) else value
        for position, value in enumerate(args)
    ]


def _default_device_is_set() -> bool:
    return any(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def _on_default_device(mode: DeviceContext, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """torch keeps the mode behind ``set_default_device`` below all others, so it names the device after ours ran."""
    kwargs = kwargs or {}
    if func in _device_constructors() and kwargs.get("device") is None:
        return call(func, args, {**kwargs, "device": mode.device})
    return func(*args, **kwargs)


def _group_by_device(original: Function, lists: Any, with_indices: bool = False) -> Any:
    """Foreach and fused optimizers and gradient clipping group tensors by device in C++, where all are on the CPU."""
    groups: dict[Any, Any] = {}
    for (_, dtype), (members, indices) in original(lists, True).items():
        for position, index in enumerate(indices):
            key = torch.device(device_of(members[0][position])), dtype
            grouped, grouped_indices = groups.setdefault(key, ([[] for _ in members], []))
            for into, tensors in zip(grouped, members, strict=True):
                into += tensors[position : position + 1]  # a list that the optimizer does not use is empty
            if with_indices:
                grouped_indices.append(index)
    return groups


def _make_wrapper(original: Function, *args: Any, **kwargs: Any) -> Any:
    """No mode is asked about this call. The wrapper gets its device from the tensors inside it."""
    return original(*args, **({**kwargs, "device": "cpu"} if _asks_for_gpu(kwargs) else kwargs))


def install(patches: Patches) -> None:
    patches.set(Tensor, "_make_wrapper_subclass", staticmethod(partial(_make_wrapper, Tensor._make_wrapper_subclass)))
    patches.replace(DeviceContext, "__torch_function__", _on_default_device)
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
    before = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)

    def restore_default_device() -> None:
        if getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) is not before:
            torch.set_default_device(before and before.device)

    patches.callback(restore_default_device)
