"""The names of the layouts, and the dense tensors that store each."""

from functools import reduce
from operator import add

import torch
from torch import Tensor

_NAMES = {
    torch.strided: "dense",
    torch.sparse_coo: "COO",
    torch.sparse_csr: "CSR",
    torch.sparse_csc: "CSC",
    torch.sparse_bsr: "BSR",
    torch.sparse_bsc: "BSC",
}
_LONGEST_SORT = 2**31 - 1  # on CUDA
BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)


def layout_name(tensor: Tensor) -> str:
    return _NAMES.get(tensor.layout) or str(tensor.layout)


def is_sparse(tensor: Tensor) -> bool:
    """True for every sparse layout; `Tensor.is_sparse` is true for COO alone."""
    return tensor.layout is not torch.strided and tensor.layout in _NAMES


def parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The dense tensors that hold a tensor's data, as stored: its indices, if any, then its values."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in BY_ROW:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in BY_COLUMN:
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor,)


def require_memory(tensor: Tensor) -> None:
    """Raises if a tensor's storage was freed or shrunk. To read or copy its values would crash the process."""
    if tensor.layout is not torch.strided:
        for part in parts(tensor) if is_sparse(tensor) else ():
            require_memory(part)
    elif length := tensor.numel():
        if not tensor.is_contiguous():
            length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if (tensor.storage_offset() + length) * tensor.itemsize > (held := tensor.untyped_storage().nbytes()):
            raise RuntimeError(f"a tensor of the shape {list(tensor.shape)} is out of bounds of its {held} bytes")


def coalesced(tensor: Tensor) -> Tensor:
    """The tensor with sorted, distinct indices. Only COO can be uncoalesced. The original does not change."""
    tensor = tensor.detach() if torch.is_grad_enabled() else tensor
    return tensor.coalesce() if tensor.is_sparse else tensor


def peak(tensor: Tensor) -> Tensor:
    """The largest stored magnitude; not finite if any value is not. One pass, far quicker than `isfinite`."""
    values = parts(tensor)[-1]
    if values.numel() == 0:
        return torch.zeros((), device=values.device)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    low, high = torch.aminmax(values)
    return torch.maximum(-low, high)


def most_repeats(ids: Tensor) -> Tensor:
    """How often the most frequent id of a vector occurs; an upper bound if it has too many for one sort."""
    return reduce(add, map(_most_repeats, ids.split(_LONGEST_SORT)))


def _most_repeats(rows: Tensor) -> Tensor:
    rows = rows.sort().values
    if len(rows) == 0:
        return rows.new_ones(())
    return (torch.searchsorted(rows, rows, right=True) - torch.arange(len(rows), device=rows.device)).max()
