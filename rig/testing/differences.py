"""Says in words how two leaves differ."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig.errors import UsageError
from rig.report.wording import count, numbered
from rig.sparse.comparison import default_tolerance, mismatch
from rig.sparse.entries import Entries, Malformed
from rig.testing.leaves import readable

_MOST_ROWS = 12


@dataclass(frozen=True)
class Standard:
    rtol: float | None
    atol: float | None
    equal_nan: bool
    check_dtype: bool = True

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise UsageError(f"{name} is a number that is not negative, not {value!r}.")


def portable(name: str, value: Any) -> Any:
    """A leaf's value in the form in which it is compared, which can be pickled whatever its layout and device."""
    if not isinstance(value, Tensor):
        return value
    try:
        return Entries.of(readable(name, value))
    except Malformed as error:
        return error


def difference(first: Any, second: Any, sides: tuple[str, str], standard: Standard) -> str | None:
    """`sides` says where each of the two portable values is from, such as `on rank 1`."""
    for value, side in zip((first, second), sides, strict=True):
        if isinstance(value, Malformed):
            return f"is not a valid sparse tensor {side}: {value}"

    def contrast(mine: object, theirs: object) -> str:
        return f"{mine} {sides[0]} and {theirs} {sides[1]}"

    mine, theirs = _entries(first), _entries(second)
    if mine is None or theirs is None:
        same = mine is None and theirs is None and first == second
        return None if same else f"is {contrast(_brief(first), _brief(second))}"
    if mine.shape != theirs.shape:
        return f"has shape {contrast(list(mine.shape), list(theirs.shape))}"
    dtypes = mine.values.dtype, theirs.values.dtype
    if standard.check_dtype and mine is first and theirs is second and dtypes[0] != dtypes[1]:
        return f"has dtype {contrast(*dtypes)}"
    rtol, atol = default_tolerance(*dtypes)
    rtol, atol = rtol if standard.rtol is None else standard.rtol, atol if standard.atol is None else standard.atol
    if (found := mismatch(mine, theirs, rtol=rtol, atol=atol, equal_nan=standard.equal_nan)) is None:
        return None
    values = contrast(found.first, found.second) + (f" (rtol {rtol:g}, atol {atol:g})" if rtol or atol else "")
    if not mine.shape:
        return f"is {values}"
    rows = numbered("row", found.rows[:_MOST_ROWS].tolist())
    if len(found.rows) > _MOST_ROWS:
        rows += f" and {len(found.rows) - _MOST_ROWS:,} more"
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
