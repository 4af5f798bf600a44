"""Measures the error of tensors against a reference, and applies a tolerance. Sparse tensors stay sparse."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rig import devices
from rig.replay.trace import Gradients
from rig.sparse.layouts import coalesced, is_sparse, parts
from rig.store.measurements import Difference

MAX_ROWS = 5
HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Tolerance:
    """A tensor's error may reach `relative` x its norm + `of_total` x the norm of all gradients + its `absolute`."""

    relative: float = 1e-4
    of_total: float = 1e-5
    absolute: Mapping[str, float] = field(default_factory=dict)
    min_lost_row: float | None = 1e-4
    """A zero row is an error if the reference's row is above this share of its largest row. None: never."""

    @classmethod
    def of(cls, relative: float) -> "Tolerance":
        return cls(relative, relative / 10, min_lost_row=None)


def double(tensor: Tensor) -> Tensor:
    """In double precision, dense or coalesced COO. Like an optimizer, it sums duplicates in their own dtype."""
    tensor = coalesced(tensor.to_sparse_coo() if is_sparse(tensor) and not tensor.is_sparse else tensor)
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else float(torch.linalg.vector_norm(parts(tensor)[-1]))


def add(left: Tensor | None, right: Tensor | None, factor: float = 1) -> Tensor | None:
    """`left + factor * right` in double precision, where `None` is zero."""
    if right is None:
        return left
    if left is None:
        return right * factor
    if left.is_sparse and not right.is_sparse:
        return right * factor + left
    return coalesced(torch.add(left, right, alpha=factor))


def doubles(gradients: Gradients, names: Iterable[str]) -> Gradients:
    with devices.current.suspended():
        return {name: None if (each := gradients.get(name)) is None else double(each) for name in names}


def all_finite(gradients: Gradients) -> bool:
    with devices.current.suspended():
        return all(math.isfinite(norm(each)) for each in gradients.values())


def compare(actual: Gradients, reference: Gradients, tolerance: Tolerance) -> list[Difference]:
    """One difference for each tensor that is not all zero on both sides. The tensors come from `doubles`."""
    with devices.current.suspended():
        sizes = {name: norm(each) for name, each in reference.items()}
        shared = tolerance.of_total * math.hypot(*sizes.values())
        differences = []
        for name, expected in reference.items():
            if sizes[name] or norm(actual[name]):
                bound = tolerance.relative * sizes[name] + shared + tolerance.absolute.get(name, 0.0)
                differences.append(measure(name, actual[name], expected, bound, tolerance.min_lost_row))
        return differences


def exceeds(differences: Iterable[Difference]) -> bool:
    return any(each.exceeds for each in differences)


def measure(
    name: str, actual: Tensor | None, expected: Tensor | None, bound: float, min_lost_row: float | None = None
) -> Difference:
    gap = add(actual, expected, -1)
    error, size = norm(gap), norm(expected) or norm(actual) or 1.0
    difference = Difference(tensor=name, error=error / size, threshold=bound / size)
    if error and expected is not None and min_lost_row is not None:
        difference.lost_rows = _lost_rows(actual, expected, min_lost_row)
    if difference.exceeds and gap is not None:
        if gap.dim():
            rows, errors = _row_norms(gap)
            worst = errors.topk(min(MAX_ROWS, int(errors.count_nonzero()))).indices
            difference.rows = rows[worst].tolist()
        difference.scale = fitted_scale(actual, expected, error)
    return difference


def fitted_scale(actual: Tensor | None, expected: Tensor | None, error: float) -> float | None:
    """The least-squares factor on the reference, if it explains the error."""
    if not (size := norm(expected)):
        return None
    scale = (norm(actual) ** 2 + size**2 - error**2) / (2 * size**2)
    return scale if norm(add(actual, expected, -scale)) <= 0.5 * error else None


def _row_norms(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that have entries, and the norm of each."""
    values = parts(tensor)[-1].abs()
    squares = values.square().flatten(1).sum(1) if values.dim() > 1 else values.square()
    if not tensor.is_sparse:
        return torch.arange(len(tensor), device=tensor.device), squares.sqrt()
    rows, positions = parts(tensor)[0][0].unique(return_inverse=True)
    return rows, squares.new_zeros(len(rows)).index_add_(0, positions, squares).sqrt()


def _lost_rows(actual: Tensor | None, expected: Tensor, min_share: float) -> list[int]:
    # A row of one number can cancel to exactly zero.
    if expected.dim() < 2 or math.prod(expected.shape[1:]) < 2 or not norm(expected):
        return []
    rows, sizes = _row_norms(expected)
    lost = sizes > min_share * sizes.max()
    if actual is not None:
        own_rows, own_sizes = _row_norms(actual)
        lost &= ~torch.isin(rows, own_rows[own_sizes > 0])
    return rows[lost][sizes[lost].argsort(descending=True)][:MAX_ROWS].tolist()
