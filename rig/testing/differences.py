"""Describes how two leaves differ, for an assertion's message."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.testing._comparison import default_tolerances

from rig.errors import UsageError
from rig.report.wording import count, numbered
from rig.sparse.comparison import mismatch
from rig.sparse.entries import Entries, Malformed
from rig.testing.leaves import readable

_MAX_ROWS = 12


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None
    atol: float | None
    equal_nan: bool
    check_dtype: bool = True

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise UsageError(f"{name} is a number that is not negative, not {value!r}.")


def portable(name: str, value: Any) -> Any:
    """A leaf's value, ready to compare. It can be pickled, whatever its layout and device."""
    if not isinstance(value, Tensor):
        return value
    try:
        return Entries.of(readable(name, value))
    except Malformed as error:
        return error


def difference(first: Any, second: Any, sides: tuple[str, str], tolerance: Tolerance) -> str | None:
    """`sides` says where each of the two portable values is from, such as `on rank 1`."""
    for value, side in zip((first, second), sides, strict=True):
        if isinstance(value, Malformed):
            return f"is not a valid sparse tensor {side}: {value}"

    def contrast(left: object, right: object) -> str:
        return f"{left} {sides[0]} and {right} {sides[1]}"

    left, right = _entries(first), _entries(second)
    if left is None or right is None:
        same = left is None and right is None and first == second
        return None if same else f"is {contrast(_brief(first), _brief(second))}"
    if left.shape != right.shape:
        return f"has shape {contrast(list(left.shape), list(right.shape))}"
    dtypes = left.values.dtype, right.values.dtype
    if tolerance.check_dtype and left is first and right is second and dtypes[0] != dtypes[1]:
        return f"has dtype {contrast(*dtypes)}"
    rtol, atol = default_tolerances(*dtypes)
    rtol, atol = rtol if tolerance.rtol is None else tolerance.rtol, atol if tolerance.atol is None else tolerance.atol
    if (found := mismatch(left, right, rtol=rtol, atol=atol, equal_nan=tolerance.equal_nan)) is None:
        return None
    values = contrast(found.first, found.second) + (f" (rtol {rtol:g}, atol {atol:g})" if rtol or atol else "")
    if not left.shape:
        return f"is {values}"
    rows = numbered("row", found.rows[:_MAX_ROWS].tolist())
    if len(found.rows) > _MAX_ROWS:
        rows += f" and {len(found.rows) - _MAX_ROWS:,} more"
    return f"differs in {rows} ({count(found.elements, 'element')}); most at {list(found.index)}, which is {values}"


def _entries(value: Any) -> Entries | None:
    if isinstance(value, int | float | complex):
        whole = isinstance(value, int) and abs(value) < 2**63
        dtype = torch.complex128 if isinstance(value, complex) else torch.long if whole else torch.float64
        return (
            Entries.of(torch.tensor(value, dtype=dtype, device="cpu")) if whole or not isinstance(value, int) else None
        )
    return value if isinstance(value, Entries) else None


def _brief(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Entries) else repr(value)
