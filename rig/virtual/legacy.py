"""The typed tensor classes of older scripts: ``torch.cuda.LongTensor(...)``, ``x.type(...)`` and ``isinstance``."""

from typing import Any

import torch
from torch import Tensor

from rig.patching import Function, Patches
from rig.virtual.moves import convert, move
from rig.virtual.state import NotEmulated, thread
from rig.virtual.tags import CPU, location, on_gpu, parse_device, stamp, tag_of

_TENSOR_TYPE = type(torch.FloatTensor)


class GpuTensorType(type):
    cpu_type: Any

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        tag = thread.device if device is None else parse_device(device)
        if tag is None or tag == CPU:
            raise RuntimeError("legacy constructor expects device type: cuda but device type: cpu was passed")
        if args and isinstance(args[0], Tensor):
            if not on_gpu(tag_of(args[0])):
                raise TypeError(f"expected {cls.__module__}.{cls.__name__} (got {type_name(args[0])})")
            aliased: Tensor = cls.cpu_type(*args, **kwargs)
            return aliased
        with torch._C.DisableTorchFunction():
            return stamp(cls.cpu_type(*args, **kwargs).clone(), tag)  # it may share a numpy array's memory

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.cpu_type) and on_gpu(tag_of(instance))


def _gpu_types(gpu_module: Any, cpu_module: Any) -> dict[str, GpuTensorType]:
    return {
        name: GpuTensorType(
            name,
            (),
            {
                "__module__": gpu_module.__name__,
                "cpu_type": getattr(cpu_module, name),
                **{field: getattr(real, field) for field in ("dtype", "layout", "is_cuda", "is_sparse")},
            },
        )
        for name, real in vars(gpu_module).items()
        if isinstance(real, _TENSOR_TYPE)
    }


_GPU_TYPES = {
    torch.cuda: _gpu_types(torch.cuda, torch),
    torch.cuda.sparse: _gpu_types(torch.cuda.sparse, torch.sparse),
}


def _name(kind: Any) -> Any:
    return f"{kind.__module__}.{kind.__name__}" if isinstance(kind, GpuTensorType | _TENSOR_TYPE) else kind


def type_name(tensor: Tensor) -> str:
    with torch._C.DisableTorchFunction():
        name = tensor.type()
    return name.replace("torch.", "torch.cuda.", 1) if on_gpu(tag_of(tensor)) else name


def _type(function: Function, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return type_name(tensor)
    name = "torch.Tensor" if dtype is Tensor else _name(dtype)
    if not isinstance(name, str):
        return function(tensor, dtype, *args, **kwargs)
    if not name.startswith("torch.cuda."):
        return convert(function(tensor, dtype, *args, **kwargs), CPU)
    device = location(tensor)
    converted = function(tensor, name.replace("cuda.", "", 1), *args, **kwargs)
    return move(converted, thread.device if device == CPU else device)


def _set_default_tensor_type(original: Function, t: Any) -> None:
    if str(_name(t)).startswith("torch.cuda."):
        raise NotEmulated('virtual GPUs cannot be the default tensor type; use torch.set_default_device("cuda")')
    original(t)


HANDLERS: dict[Any, Function] = {Tensor.type: _type}


def install(patches: Patches) -> None:
    for module, gpu_types in _GPU_TYPES.items():
        patches.rebind(module, **gpu_types)
    patches.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
