"""Readings of tensors on the CPU, through numpy, whose calls cost a fraction of torch's.

Each has a twin in plain torch operations, for GPUs and for the dtypes that numpy lacks.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]

_PLAIN = (torch.float32, torch.float64, torch.int64, torch.int32)


def array(tensor: Tensor) -> Array | None:
    """The values of a dense or COO tensor, without a copy, if numpy reads them quickly."""
    if tensor.dtype not in _PLAIN or not tensor.is_cpu:
        return None
    try:
        return (tensor._values() if tensor.is_sparse else tensor).numpy()
    except (TypeError, RuntimeError):  # another layout, or autograd is recording
        return None


def peak(values: Array) -> float:
    return float(max(values.max(), -values.min())) if values.size else 0.0  # both are NaN, or neither


def most_repeats(rows: Array) -> int:
    ordered = np.sort(rows)
    starts = np.flatnonzero(ordered[1:] != ordered[:-1])
    return int(np.diff(starts, prepend=-1, append=len(rows) - 1).max()) or 1


def are_valid_rows(rows: Array, size: int, coalesced: bool) -> bool:
    if not len(rows):
        return True
    if coalesced:
        return bool(rows[0] >= 0 and rows[-1] < size and (rows[1:] > rows[:-1]).all())
    return bool(rows.min() >= 0 and rows.max() < size)


def first_changed_row(before: Array, after: Array, exempt: Array) -> int | None:
    """By bits, so a NaN equals itself. `exempt` may name rows that the arrays do not have."""
    bits = f"i{before.itemsize}"
    changed = (before.view(bits) != after.view(bits)).reshape(len(before), -1)
    changed[exempt[(exempt >= 0) & (exempt < len(before))]] = False
    return int(changed.argmax()) // changed.shape[1] if changed.any() else None
