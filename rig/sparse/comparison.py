"""Whether two tensors have the same value, whatever their layouts, and if not, where they differ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rig.sparse.entries import Entries, aligned, widened

# (rtol, atol), as in torch.testing.assert_close. Other dtypes must be equal.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex32: (1e-3, 1e-5),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Mismatch:
    elements: int
    rows: Tensor  # sorted and distinct; none for a scalar
    index: tuple[int, ...]  # of the greatest difference
    first: complex
    second: complex


def default_tolerance(*dtypes: torch.dtype) -> tuple[float, float]:
    """(rtol, atol) of the least precise dtype."""
    return max(_TOLERANCES.get(dtype, (0.0, 0.0)) for dtype in dtypes)


def mismatch(first: Entries, second: Entries, *, rtol: float, atol: float, equal_nan: bool) -> Mismatch | None:
    """The elements for which `|first - second| <= atol + rtol * |second|` does not hold. The shapes are equal."""
    indices, mine, theirs = aligned(first, second)
    # torch would compare float32 with int64 in float32.
    wrong = mine != theirs if mine.dtype == theirs.dtype else widened(mine) != widened(theirs)
    where = wrong.nonzero().T
    mine, theirs = mine[wrong], theirs[wrong]
    wide = torch.complex128 if mine.is_complex() or theirs.is_complex() else torch.float64
    close = torch.isclose(mine.to(wide), theirs.to(wide), rtol, atol, equal_nan)
    if rtol == atol == 0:  # integers that differ can round to the same float
        close &= mine != mine
    if close.all():
        return None
    where, mine, theirs = where[:, ~close], mine[~close], theirs[~close]
    positions = torch.cat([indices[:, where[0]], where[1:]])
    worst = int((mine.to(wide) - theirs.to(wide)).abs().nan_to_num(float("inf")).argmax())
    index = tuple(positions[:, worst].tolist())
    return Mismatch(len(mine), positions[:1].unique(), index, mine[worst].item(), theirs[worst].item())
