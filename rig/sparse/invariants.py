"""Checks the invariants that torch assumes of a sparse tensor, and by default never checks."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rig.sparse.layouts import BY_ROW, is_sparse, parts

# Whether an invariant is broken, and a function that builds the message.
_Test = tuple[Tensor | bool, Callable[[], str]]


def violation(tensor: Tensor) -> str | None:
    """Describes the first invariant that the tensor breaks. Safe on tensors that would crash a kernel."""
    return next((describe() for broken, describe in _tests(tensor) if broken), None)


def is_invalid(tensor: Tensor) -> Tensor:
    """The same test, as a flag on the tensor's device. It does not synchronise."""
    flag = torch.zeros((), dtype=torch.bool, device=tensor.device)
    for broken, _ in _tests(tensor):
        flag = flag | broken
    return flag


def _tests(tensor: Tensor) -> Iterator[_Test]:
    if is_sparse(tensor):
        yield from _coo_tests(tensor) if tensor.layout is torch.sparse_coo else _compressed_tests(tensor)


def _coo_tests(tensor: Tensor) -> Iterator[_Test]:
    indices, values = parts(tensor)
    if indices.shape[1] != len(values):
        yield True, lambda: f"it has {indices.shape[1]} indices but {len(values)} values"
        return
    dimensions = indices.unbind()
    for dim, along in enumerate(dimensions):
        yield _in_range(along, tensor.shape[dim], f"dimension {dim}")
    if not tensor.is_coalesced() or len(values) < 2 or not dimensions:
        return
    # Compared a dimension at a time, since a flattened index can overflow.
    rises = dimensions[-1].diff() > 0
    for along in reversed(dimensions[:-1]):
        change = along.diff()
        rises = (change > 0) | ((change == 0) & rises)

    def describe() -> str:
        at = int(rises.view(torch.uint8).argmin())
        first, second = indices[:, at].tolist(), indices[:, at + 1].tolist()
        problem = f"index {first} is repeated" if first == second else f"index {first} comes before {second}"
        return f"it is marked coalesced, but {problem}"

    yield ~rises.all(), describe


def _compressed_tests(tensor: Tensor) -> Iterator[_Test]:
    pointers, indices, values = parts(tensor)
    batch = pointers.dim() - 1
    sizes = list(tensor.shape[batch : batch + 2])
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        sizes = [size // max(block, 1) for size, block in zip(sizes, values.shape[batch + 1 :], strict=False)]
    line, across = ("row", "column") if tensor.layout in BY_ROW else ("column", "row")
    lines, width = sizes if tensor.layout in BY_ROW else reversed(sizes)
    count = indices.shape[-1]
    yield count != values.shape[batch], lambda: f"it has {count} {across} indices but {values.shape[batch]} values"
    if pointers.shape[-1] != lines + 1:
        yield True, lambda: f"it has {pointers.shape[-1]} {line} pointers for {lines} {line}s"
        return
    bad_pointers = pointers[..., 0].any() | (pointers[..., -1] != count).any() | (pointers.diff() < 0).any()
    yield bad_pointers, lambda: f"its {line} pointers do not rise from 0 to {count}, its number of entries"
    yield _in_range(indices, width, f"its {across}s")
    starts = torch.zeros((*indices.shape[:-1], count + 1), dtype=torch.bool, device=indices.device)
    starts.scatter_(-1, pointers.long().clamp(0, count), True)
    unsorted = ((indices.diff() <= 0) & ~starts[..., 1:count]).any()
    yield unsorted, lambda: f"the {across} indices within a {line} are not sorted and distinct"


def _in_range(indices: Tensor, size: int, of: str) -> _Test:
    if indices.numel() == 0:
        return False, str
    low, high = torch.aminmax(indices)
    return (low < 0) | (high >= size), lambda: f"index {int(low if low < 0 else high)} is outside {of}, of size {size}"
