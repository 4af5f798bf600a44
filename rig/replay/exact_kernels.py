"""Computes lookups and sparse products by plain indexing in float64, only on the rows in use."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig.replay.tolerance import MAX_ROWS, double, fitted_scale, norm
from rig.sparse.layouts import is_sparse, parts
from rig.store.measurements import Difference

_MAX_ERROR = 1 / 16
"""A sum whose error exceeds this share of its terms' magnitudes is wrong, however many terms it has."""


@dataclass
class Sums:
    """Rows that are each a sum of terms."""

    rows: Tensor
    values: Tensor
    magnitudes: Tensor  # the sums of the terms' absolute values
    terms: Tensor

    @classmethod
    def of(cls, targets: Tensor, terms: Tensor) -> "Sums":
        rows, positions, counts = targets.unique(return_inverse=True, return_counts=True)
        zeros = terms.new_zeros(len(rows), terms.shape[1])
        return cls(rows, zeros.index_add(0, positions, terms), zeros.index_add(0, positions, terms.abs()), counts)

    def compare(self, actual: Tensor | None, dtype: torch.dtype, tolerance: float | None) -> Difference | None:
        """The difference of the worst row of a matrix, dense or sparse; `None` if there is nothing to compare."""
        rows, values = _nonzero_rows(actual, self.values)
        all_rows, positions = torch.cat([self.rows, rows]).unique(return_inverse=True)
        if not len(all_rows) or not self.values.isfinite().all() or not values.isfinite().all():
            return None

        def scatter(source: Tensor, at: Tensor) -> Tensor:
            return source.new_zeros(len(all_rows), *source.shape[1:]).index_add_(0, at, source)

        own, found = positions[: len(self.rows)], scatter(values, positions[len(self.rows) :])
        exact, terms = scatter(self.values, own), scatter(self.terms, own)
        magnitudes, errors = scatter(self.magnitudes.norm(dim=1), own), (found - exact).norm(dim=1)
        if not magnitudes.any() and not errors.any():
            return None
        limits = torch.finfo(dtype)
        share = (limits.eps * (4 + terms / 2)).clamp(max=_MAX_ERROR) if tolerance is None else tolerance
        bounds = share * magnitudes + limits.smallest_normal * (terms + 1) * exact.shape[1] ** 0.5
        ratios = errors / bounds
        row = int(ratios.argmax())
        size = float(exact[row].norm()) or float(magnitudes[row]) or float(errors[row]) or 1.0
        difference = Difference(tensor=None, error=float(errors[row]) / size, threshold=float(bounds[row]) / size)
        if difference.exceeds:
            column = int((found[row] - exact[row]).abs().argmax())
            difference.rows = all_rows[ratios.topk(min(MAX_ROWS, int((ratios > 1).sum()))).indices].tolist()
            difference.worst = float(found[row, column]), float(exact[row, column])
            difference.terms, difference.dtype = int(terms[row]), limits.dtype
            difference.scale = fitted_scale(found, exact, norm(found - exact))
        return difference


def _nonzero_rows(matrix: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor]:
    if matrix is None:
        return like.new_zeros(0, dtype=torch.long), like[:0]
    if is_sparse(matrix) and (matrix := double(matrix)).sparse_dim() == 1:
        return parts(matrix)[0][0], parts(matrix)[1]
    matrix = matrix.detach().to_dense()
    rows = matrix.any(dim=1).nonzero().flatten()
    return rows, matrix[rows].double()


class Lookup:
    """An Embedding is an EmbeddingBag whose bags hold one id each, and whose padding row is read but not trained."""

    def __init__(self, arguments: dict[str, Any], bagged: bool) -> None:
        ids, weight = arguments["input"].long(), arguments["weight"].detach()
        offsets, weights = arguments.get("offsets"), arguments.get("per_sample_weights")
        self._mode = arguments.get("mode", "mean") if bagged else "sum"
        self._by_frequency = bool(arguments.get("scale_grad_by_freq"))
        self.has_cpu_bug = bagged and self._by_frequency  # torch 2.13 divides a row by another row's count
        positions = torch.arange(ids.numel(), device=ids.device)
        if not bagged:
            self._count, bags = ids.numel(), positions
        elif ids.dim() == 2:
            self._count, bags = len(ids), positions // max(1, ids.shape[1])
        else:
            assert offsets is not None
            self._count = len(offsets) - bool(arguments.get("include_last_offset"))
            bags = torch.bucketize(positions, offsets.long().contiguous(), right=True) - 1
        ids, padding = ids.flatten(), arguments.get("padding_idx")
        real = (bags < self._count) & (ids != (-1 if padding is None else padding % len(weight)))
        self._size, self._read = len(ids), positions[real] if bagged else positions
        self._ids, self._bags, self._trained = ids[self._read], bags[self._read], real[self._read]
        self._vectors = weight.index_select(0, self._ids).double()
        self._factors = torch.ones_like(self._vectors[:, :1])
        if weights is not None:
            self._factors = weights.detach().flatten()[self._read, None].double()
        elif self._mode == "mean":
            self._factors = 1 / self._bags.bincount()[self._bags, None].double()
        elif self._mode == "max":
            self._factors = self._first_maxima()

    def output(self) -> Sums:
        return Sums.of(self._bags, self._vectors * self._factors)

    def gradient(self, of: str, upstream: Tensor) -> Sums:
        incoming = upstream.reshape(self._count, self._vectors.shape[1])[self._bags].double()
        if of == "per_sample_weights":
            products = incoming * self._vectors
            return Sums.of(self._read.repeat_interleave(products.shape[1]), products.reshape(-1, 1))
        sums = Sums.of(self._ids[self._trained], (incoming * self._factors)[self._trained])
        if self._by_frequency:
            sums.values, sums.magnitudes = (each / sums.terms[:, None] for each in (sums.values, sums.magnitudes))
        return sums

    def _first_maxima(self) -> Tensor:
        vectors, bags = self._vectors, self._bags[:, None].expand_as(self._vectors)
        start = vectors.new_zeros(self._count, vectors.shape[1])
        largest = start.scatter_reduce(0, bags, vectors, "amax", include_self=False).gather(0, bags)
        positions = torch.arange(len(vectors), device=vectors.device).double()[:, None]
        candidates = torch.where(vectors == largest, positions, torch.inf)
        first = start.scatter_reduce(0, bags, candidates, "amin", include_self=False).gather(0, bags)
        return positions.eq(first).double()


class Product:
    """`alpha * sparse @ dense + beta * added`."""

    def __init__(
        self, sparse: Tensor, dense: Tensor, added: Tensor | None, alpha: float, beta: float, mean: bool
    ) -> None:
        indices, values = parts(sparse.detach().double().to_sparse_coo())
        self._rows, self._columns = indices
        self._factors = torch.full_like(values, alpha)[:, None]
        if mean:
            self._factors = self._factors / self._rows.bincount()[self._rows, None]
        self._values = values[:, None] * self._factors
        self._vectors, self._shape = dense.detach()[self._columns].double(), (len(sparse), dense.shape[1])
        self._added = None if added is None or not beta else beta * added.detach().double().expand(self._shape)

    def output(self) -> Sums:
        if self._added is None:
            return Sums.of(self._rows, self._values * self._vectors)
        all_rows = torch.arange(len(self._added), device=self._rows.device)
        return Sums.of(torch.cat([self._rows, all_rows]), torch.cat([self._values * self._vectors, self._added]))

    def gradient(self, of: str, upstream: Tensor) -> Sums:
        incoming = upstream.reshape(self._shape)[self._rows].double()
        if of == "dense":
            return Sums.of(self._columns, self._values * incoming)
        products = incoming * self._vectors * self._factors
        entries = torch.arange(len(products), device=products.device)
        return Sums.of(entries.repeat_interleave(products.shape[1]), products.reshape(-1, 1))

    def at_entries(self, gradient: Tensor) -> Tensor:
        """The sparse operand's gradient where the operand has entries, as a column."""
        if not is_sparse(gradient):
            return gradient[self._rows, self._columns][:, None]
        indices, values = parts(double(gradient))
        width = gradient.shape[1]
        keys, wanted = indices[0] * width + indices[1], self._rows * width + self._columns
        at = torch.searchsorted(keys, wanted)
        found = torch.cat([keys, keys.new_full((1,), -1)])[at].eq(wanted)
        return (torch.cat([values, values.new_zeros(1)])[at] * found)[:, None]
