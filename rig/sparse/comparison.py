"""Compares the values of two tensors of any layouts, and finds where they differ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rig.sparse.entries import Entries, aligned, widened


@dataclass(frozen=True)
class Mismatch:
    elements: int
    rows: Tensor  # sorted and distinct; none for a scalar
    index: tuple[int, ...]  # of the greatest difference
    first: complex
    second: complex


def mismatch(first: Entries, second: Entries, *, rtol: float, atol: float, equal_nan: bool) -> Mismatch | None:
    """The elements for which `|first - second| <= atol + rtol * |second|` does not hold. The shapes are equal."""
    indices, left, right = aligned(first, second)
    # torch would compare float32 with int64 in float32.
    wrong = left != right if left.dtype == right.dtype else widened(left) != widened(right)
    where = wrong.nonzero().T
    left, right = left[wrong], right[wrong]
    wide = torch.complex128 if left.is_complex() or right.is_complex() else torch.float64
    close = torch.isclose(left.to(wide), right.to(wide), rtol, atol, equal_nan)
    if rtol == atol == 0:  # integers that differ can round to the same float
        close &= left != left
    if close.all():
        return None
    where, left, right = where[:, ~close], left[~close], right[~close]
    positions = torch.cat([indices[:, where[0]], where[1:]])
    worst = int((left.to(wide) - right.to(wide)).abs().nan_to_num(float("inf")).argmax())
    index = tuple(positions[:, worst].tolist())
    return Mismatch(len(left), positions[:1].unique(), index, left[worst].item(), right[worst].item())
