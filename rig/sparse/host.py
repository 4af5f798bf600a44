"""The memory of CPU tensors."""

import ctypes
from typing import Any

import numpy as np
from torch import Tensor

Array = np.ndarray[Any, Any]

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
