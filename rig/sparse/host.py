"""Reads CPU tensors through numpy, whose calls have far less overhead than torch's.

Each function has an equivalent in torch operations, for GPUs and for the dtypes that numpy lacks.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]

_PLAIN = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64, torch.int32: np.int32}
_READ_ONLY = 0x100
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def memory(tensor: Tensor) -> memoryview | None:
    """A dense tensor's bytes, if it is contiguous and on the CPU. The view does not keep the tensor alive.

    It avoids `Tensor.numpy`, after which torch never lets the tensor's storage be resized.
    """
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return _memory_at(address, tensor.nbytes, _READ_ONLY) if (address := tensor.data_ptr()) else None


def array(tensor: Tensor) -> Array | None:
    """The values of a dense or COO tensor, if numpy reads them quickly. It is a view of their `memory`."""
    values = tensor._values() if tensor.is_sparse else tensor
    if values.layout is not torch.strided or values.dtype not in _PLAIN or (stored := memory(values)) is None:
        return None
    return np.ndarray(values.shape, _PLAIN[values.dtype], stored)


def first_changed_row(before: Array, after: Array, exempt: Array) -> int | None:
    """Compares bits, so a NaN equals itself. `exempt` may name rows that the arrays do not have."""
    bits = f"i{before.itemsize}"
    changed = (before.view(bits) != after.view(bits)).reshape(len(before), -1)
    changed[exempt[(exempt >= 0) & (exempt < len(before))]] = False
    return int(changed.argmax()) // changed.shape[1] if changed.any() else None
