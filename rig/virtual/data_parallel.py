"""What DataParallel needs: the three functions of torch/csrc/cuda/comm.cpp, and threads for its replicas.

They make the calls that the C++ makes, so that what fails there, such as a CSR buffer, fails here with the same words.
"""

import importlib
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import torch
import torch.cuda.nccl
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from rig.patching import Patches
from rig.virtual.state import note, thread
from rig.virtual.streams import Stream
from rig.virtual.tags import CPU, device_name

# As an attribute of its package, this name is the function.
_parallel_apply = importlib.import_module("torch.nn.parallel.parallel_apply")


def broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.layout, tensor.dtype), []).append(tensor)
    outputs = [list(tensors)]  # the first device gets the originals, not copies
    for device in devices[1:]:
        copies = {}
        for kind in kinds.values():
            sent = _send_coo(kind, device) if kind[0].is_sparse else _send_flat(kind, device)
            # .data gives each a version counter of its own; as views of one buffer they would share one.
            copies.update({id(tensor): copy.data for tensor, copy in zip(kind, sent, strict=True)})
        outputs.append([copies[id(tensor)] for tensor in tensors])
    return outputs


def _send_flat(tensors: list[Tensor], device: int) -> Sequence[Tensor]:
    sent: Sequence[Tensor] = _unflatten_dense_tensors(_flatten_dense_tensors(tensors).to(device), tensors)
    return sent


def _send_coo(tensors: list[Tensor], device: int) -> Sequence[Tensor]:
    all_indices = _send_flat([tensor._indices() for tensor in tensors], device)
    all_values = _send_flat([tensor._values() for tensor in tensors], device)
    return [
        torch.sparse_coo_tensor(indices, values, t.shape, is_coalesced=t.is_coalesced(), check_invariants=False)
        for t, indices, values in zip(tensors, all_indices, all_values, strict=True)
    ]


def scatter(tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, _: Any) -> list[Tensor]:
    chunks = tensor.split_with_sizes(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    first = tensors[0]
    shape = list(first.shape)
    for position, tensor in enumerate(tensors):
        if tensor.get_device() == CPU:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {position} has device cpu"
            )
        if tensor.dim() != first.dim():
            raise RuntimeError(
                "Expected all input tensors to have the same number of dimensions, but "
                f"tensor at index {position} has {tensor.dim()} dimensions, (expected {first.dim()})"
            )
        shape[dim] = tensor.size(dim)
        if list(tensor.shape) != shape:
            raise RuntimeError(
                f"Input tensor at index {position} has invalid shape {list(tensor.shape)}, but expected {shape}"
            )
    sizes = [tensor.size(dim) for tensor in tensors]
    shape[dim] = sum(sizes)
    device = "cuda" if destination is None else device_name(destination)
    result = torch.empty(
        shape, dtype=first.dtype, layout=first.layout, device=device, memory_format=torch.contiguous_format
    )
    for chunk, tensor in zip(result.split_with_sizes(sizes, dim), tensors, strict=True):
        chunk.copy_(tensor)
    return result


class ReplicaThread(threading.Thread):
    """Runs to its end before the next one starts, so that runs repeat."""

    def start(self) -> None:
        self._callers_dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        super().start()
        waits = 0
        while self.is_alive() and waits < 5:
            self.join(0.05)
            waits = waits + 1 if self._is_waiting() else 0
        if self.is_alive():
            note("replicas that wait for each other", "ran side by side, so the run may not repeat exactly")

    def run(self) -> None:
        thread.callers_autocast_dtype = self._callers_dtype
        super().run()

    def _is_waiting(self) -> bool:
        frame = sys._current_frames().get(self.ident or 0)
        return frame is not None and frame.f_code is threading.Condition.wait.__code__


def install(patches: Patches) -> None:
    patches.set(torch._C, "_broadcast_coalesced", broadcast_coalesced, create=True)
    patches.set(torch._C, "_scatter", scatter, create=True)
    patches.set(torch._C, "_gather", gather, create=True)
    patches.replace(torch.cuda.nccl, "is_available", lambda tensors: False)  # reduce_add then sums in Python
    patches.replace(torch.nn.parallel._functions, "_get_stream", lambda d: None if d.type == "cpu" else Stream(d))
    patches.set(_parallel_apply, "threading", types.SimpleNamespace(**{**vars(threading), "Thread": ReplicaThread}))
