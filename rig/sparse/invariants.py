"""What torch assumes of a sparse tensor and, by default, never checks."""

import torch
from torch import Tensor

from rig.sparse.layouts import BY_ROW, is_sparse, parts


def violation(tensor: Tensor) -> str | None:
    """The first invariant that the tensor breaks, in words. Safe on tensors that would crash a kernel."""
    if not is_sparse(tensor):
        return None
    return _coo_violation(tensor) if tensor.layout is torch.sparse_coo else _compressed_violation(tensor)


def _coo_violation(tensor: Tensor) -> str | None:
    indices, values = parts(tensor)
    if indices.shape[1] != len(values):
        return f"it has {indices.shape[1]} indices but {len(values)} values"
    for dim, along in enumerate(indices):
        if problem := _out_of_range(along, tensor.shape[dim], f"dimension {dim}"):
            return problem
    if not tensor.is_coalesced() or len(values) < 2:
        return None
    # Compared a dimension at a time, since a flattened index can overflow.
    rises = torch.zeros(len(values) - 1, dtype=torch.bool, device=indices.device)
    for along in reversed(indices.unbind()):
        change = along.diff()
        rises = (change > 0) | ((change == 0) & rises)
    if rises.all():
        return None
    at = int((~rises).nonzero()[0])
    first, second = indices[:, at].tolist(), indices[:, at + 1].tolist()
    problem = f"index {first} is repeated" if first == second else f"index {first} comes before {second}"
    return f"it is marked coalesced, but {problem}"


def _compressed_violation(tensor: Tensor) -> str | None:
    pointers, indices, values = parts(tensor)
    batch = pointers.dim() - 1
    sizes = list(tensor.shape[batch : batch + 2])
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        sizes = [size // max(block, 1) for size, block in zip(sizes, values.shape[batch + 1 :], strict=False)]
    line, across = ("row", "column") if tensor.layout in BY_ROW else ("column", "row")
    lines, width = sizes if tensor.layout in BY_ROW else reversed(sizes)
    count = indices.shape[-1]
    if count != values.shape[batch]:
        return f"it has {count} {across} indices but {values.shape[batch]} values"
    if pointers.shape[-1] != lines + 1:
        return f"it has {pointers.shape[-1]} {line} pointers for {lines} {line}s"
    if pointers[..., 0].any() or (pointers[..., -1] != count).any() or (pointers.diff() < 0).any():
        return f"its {line} pointers do not rise from 0 to {count}, its number of entries"
    if problem := _out_of_range(indices, width, f"its {across}s"):
        return problem
    starts = torch.zeros((*indices.shape[:-1], count + 1), dtype=torch.bool, device=indices.device)
    starts.scatter_(-1, pointers.long(), True)
    if ((indices.diff() <= 0) & ~starts[..., 1:count]).any():
        return f"the {across} indices within a {line} are not sorted and distinct"
    return None


def _out_of_range(indices: Tensor, size: int, of: str) -> str | None:
    if indices.numel() == 0:
        return None
    low, high = (int(end) for end in torch.aminmax(indices))
    if low >= 0 and high < size:
        return None
    return f"index {low if low < 0 else high} is outside {of}, of size {size}"
