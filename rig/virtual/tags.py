"""Records which device a tensor is on.

Every tensor stays a CPU tensor. Its device is a tag on its storage, so views, ``.data`` and the tensors that autograd
saves all agree. A tag is ``CPU``, a GPU's index, or None. C++ makes untagged tensors whenever it copies another
tensor's options, since those say "cpu"; such a tensor fits any device, and takes the one that is first written to it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch, _functorch

from rig.virtual.state import process, thread

CPU = -1
_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)


def device_name(tag: int) -> str:
    return "cpu" if tag == CPU else f"cuda:{tag}"


def on_gpu(tag: int | None) -> bool:
    return tag is not None and tag != CPU


def parse_device(device: Any) -> int | None:
    """The tag for anything that torch takes as a device; None for the types that are not emulated, such as meta."""
    with DisableTorchFunction():
        device = torch.device(device) if isinstance(device, str | torch.device) else torch.device("cuda", device)
    if device.type != "cuda":
        return CPU if device.type == "cpu" else None
    index: int = thread.device if device.index is None else device.index
    if index >= process.count:
        raise RuntimeError(f"CUDA error: invalid device ordinal ({device}, with {process.count} virtual GPUs)")
    return index


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            found += tensors_in(value)
    return found


def _storages(tensor: Tensor, *, indices: bool) -> Sequence[torch.UntypedStorage]:
    """The storage of the values, then those of the indices. Torch functions must be off."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        inner = tensors_in(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return _storages(inner[0], indices=indices) if inner else ()
    if tensor.is_meta:
        return ()
    layout = tensor.layout
    if layout is torch.strided:
        try:
            return (tensor.untyped_storage(),)
        except RuntimeError:
            if _functorch.is_functorch_wrapped_tensor(tensor):
                return _storages(_functorch.get_unwrapped(tensor), indices=indices)
            return ()
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return _storages(_functorch.get_unwrapped(tensor), indices=indices)
    with _DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch._C._AutoDispatchBelowAutograd():
        if layout is torch.sparse_coo:
            getters = [Tensor._values, Tensor._indices]
        elif layout in _ROW_COMPRESSED:
            getters = [Tensor.values, Tensor.crow_indices, Tensor.col_indices]
        elif layout in _COLUMN_COMPRESSED:
            getters = [Tensor.values, Tensor.ccol_indices, Tensor.row_indices]
        else:
            return ()
        return [get(tensor).untyped_storage() for get in (getters if indices else getters[:1])]


def storage_tag(storage: Any) -> int | None:
    return getattr(storage, process.tag_attribute, None)


def tag_storage(storage: Any, tag: int) -> None:
    setattr(storage, process.tag_attribute, tag)


def tag_of(tensor: Tensor) -> int | None:
    with DisableTorchFunction():
        storages = _storages(tensor, indices=False)
    return getattr(storages[0], process.tag_attribute, None) if storages else None


def stamp(tensor: Tensor, tag: int) -> Tensor:
    """Put a tensor whose memory is its own on a device."""
    if tag != CPU:
        process.use_gpu()
    with DisableTorchFunction():
        for storage in _storages(tensor, indices=True):
            tag_storage(storage, tag)
    return tensor


def adopt(tensor: Tensor, tag: int) -> None:
    """Tag those parts of a tensor that have no tag yet."""
    attribute = process.tag_attribute
    with DisableTorchFunction():
        for storage in _storages(tensor, indices=True):
            if not hasattr(storage, attribute):
                setattr(storage, attribute, tag)


def called_from_cpp() -> bool:
    return thread.in_callback or torch._C._current_graph_task_id() != -1


def location(tensor: Tensor) -> int:
    """A tensor's tag, or the best guess.

    In ordinary code, a tensor without a tag came from numpy, a file or the time before the emulation. In a backward
    function or a hook, C++ made it for the current device.
    """
    tag = tag_of(tensor)
    if tag is not None:
        return tag
    return thread.device if called_from_cpp() and not thread.suspended else CPU


def device_of(tensor: Tensor) -> str:
    """The device that the user's code sees, such as "cpu" or "cuda:1". It changes no tag."""
    if not process.count:
        return str(tensor.device)
    with DisableTorchFunction():
        if not tensor.is_cpu:
            return str(tensor.device)
    return device_name(location(tensor))
