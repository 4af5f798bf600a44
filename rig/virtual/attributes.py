"""A tensor's device attributes, and the calls that fail on a GPU tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase

from rig.patching import Function
from rig.virtual.legacy import type_name
from rig.virtual.state import NotEmulated
from rig.virtual.tags import CPU, adopt, device_name, location, on_gpu, tag_of


def _answer(answer: Callable[[int], Any]) -> Function:
    return lambda function, tensor: function(tensor) if tensor.is_meta else answer(location(tensor))


def _device(function: Function, *args: Any, **kwargs: Any) -> Any:
    """``torch.device(1)`` means the accelerator's device 1."""
    return function("cuda", *args) if args and isinstance(args[0], int) else function(*args, **kwargs)


def _numpy(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    tag = tag_of(tensor)
    if tag is None or tag == CPU:
        return function(tensor, *args, **kwargs)
    if kwargs.get("force"):
        return function(tensor, *args, **kwargs).copy()
    raise TypeError(
        f"can't convert {device_name(tag)} device type tensor to numpy. "
        "Use Tensor.cpu() to copy the tensor to host memory first."
    )


def _dlpack(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if on_gpu(tag_of(tensor)):
        raise NotEmulated("virtual GPUs cannot hand a GPU tensor to another library through DLPack")
    return function(tensor, *args, **kwargs)


def _get_grad(function: Function, tensor: Tensor) -> Any:
    grad = function(tensor)
    if grad is not None:
        adopt(grad, location(tensor))
    return grad


def _set_grad(function: Function, tensor: Tensor, grad: Any) -> None:
    own, given = tag_of(tensor), tag_of(grad) if isinstance(grad, Tensor) else None
    if own is not None and given is not None and own != given:
        if on_gpu(own) and on_gpu(given):
            what = f"located on device with index '{given}' to a tensor located on device with index '{own}'"
        else:
            what = "with device type '{}' to a tensor with device type '{}'".format(
                *(("cpu", "cuda") if given == CPU else ("cuda", "cpu"))
            )
        raise RuntimeError(
            f"attempting to assign a gradient {what}. "
            "Please ensure that the gradient and the tensor are on the same device"
        )
    function(tensor, grad)


def pin(tensor: Tensor) -> Tensor:
    if on_gpu(tag_of(tensor)):
        raise RuntimeError(f"cannot pin '{type_name(tensor)}' only dense CPU tensors can be pinned")
    if tensor.layout is torch.strided:
        tensor.untyped_storage()._virtual_pinned = True  # type: ignore[attr-defined]
    return tensor


def _is_pinned(function: Function, tensor: Tensor, device: Any = None) -> bool:
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "_virtual_pinned")


def _pin_memory(function: Function, tensor: Tensor, device: Any = None) -> Tensor:
    return tensor if _is_pinned(function, tensor) else pin(tensor.clone())


def _getter(name: str) -> Any:
    return getattr(TensorBase, name).__get__


HANDLERS: dict[Any, Function] = {
    _getter("device"): _answer(lambda tag: torch.device(device_name(tag))),
    _getter("is_cuda"): _answer(on_gpu),
    _getter("is_cpu"): _answer(lambda tag: tag == CPU),
    _getter("grad"): _get_grad,
    vars(TensorBase)["grad"].__set__: _set_grad,
    Tensor.get_device: _answer(int),
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.__dlpack__: _dlpack,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: _is_pinned,
    torch.device: _device,
}
