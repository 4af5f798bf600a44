"""The gradient that a lookup implies for its table, at a cost of a few numbers for each id.

The torch operations here define the results, and never wait for a GPU. On a CPU the kernel computes them for float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rig.sparse import kernel
from rig.sparse.sketches import PROJECTIONS, index_weights, project_rows

_LARGEST_WEIGHT = 1.25**2  # in a projection
_KERNEL_ERROR = 1e-3  # of the sum of the terms' magnitudes
_UNDERFLOW = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Bags:
    """The ids of one feature."""

    ids: Tensor
    lengths: Tensor | None = None
    """How many of them each row of the output pools. Without it, each id has a row of its own."""
    weights: Tensor | None = None
    mean: bool = False

    def terms(self, gradient: Tensor, first_column: int = 0) -> Tensor:
        """What each id adds to its row's gradient, given that of the output: the projections, then the norm."""
        count, lengths = self.ids.numel(), self.lengths
        if (built := kernel.best()) and kernel.is_matrix(gradient) and (lengths is None or kernel.is_vector(lengths)):
            terms = built.bag_terms(gradient, first_column, lengths, self.mean, count)
        else:
            values = gradient.detach().double()
            terms = torch.cat([project_rows(values, first_column), values.norm(dim=1, keepdim=True)], 1)
            if lengths is not None:
                terms = (terms / lengths.clamp(min=1)[:, None] if self.mean else terms)[_bag_of_each(lengths, count)]
        if self.weights is not None:
            terms *= self.weights[:, None]
            terms[:, -1].abs_()
        return terms


@dataclass(frozen=True)
class Update:
    """One that must move each row of a table by `rate` times its gradient, over a divisor."""

    rows: Tensor
    """That were looked up, each with its term."""
    terms: Tensor
    rate: float
    first_columns: Sequence[int]
    """Of each of the table's shards. They lie one below the other."""
    chosen: slice
    """Of `rows`: the sample that is checked, with its weights before the update and its divisors."""
    before: Tensor
    divisors: Tensor | None = None

    def first_wrong(self, table: Tensor) -> Tensor:
        """The first sampled row that did not move so, or else the table's height. The bounds hold for any rounding."""
        (height, width), sample, limits = table.shape, self.rows[self.chosen].contiguous(), torch.finfo(table.dtype)
        # The bound is these times the magnitudes of the row's weights, times those of its terms, and alone.
        by_weights, by_terms, floor = (
            _LARGEST_WEIGHT * each for each in (4 * limits.eps, _KERNEL_ERROR * math.sqrt(width), width * _UNDERFLOW)
        )
        first, *others = self.first_columns
        matrices = (table, self.before) if self.divisors is None else (table, self.before, self.divisors)
        if (built := kernel.best()) and not others and all(map(kernel.is_matrix, matrices)):
            sampled, numbers = (sample, self.before, self.divisors), (self.rate, by_weights, by_terms, floor)
            row = built.first_wrong_row(table, first, sampled, (self.rows, self.terms.contiguous()), numbers)
            return torch.tensor(row, device="cpu")
        after = table.index_select(0, sample).float()
        moved, magnitudes = self.before.float() - after, after.abs_().add_(limits.tiny)
        if self.divisors is not None:
            moved, magnitudes = moved.mul_(self.divisors), magnitudes.mul_(self.divisors)
        got = project_rows(moved, first)
        for shard, start in enumerate(others, 1):
            got = project_rows(moved, start).where(sample[:, None] // (height // (len(others) + 1)) == shard, got)
        wanted = self._sums().mul_(self.rate)
        bound = by_weights * magnitudes.sum(1) + by_terms * wanted[:, -1].abs() + floor
        return sample.where((got - wanted[:, :-1]).abs_().amax(1) > bound, height).min()

    def _sums(self) -> Tensor:
        """For each sampled row, of all its terms."""
        rows, order = self.rows.sort()
        runs = torch.cat([rows.new_zeros(1), (rows[1:] != rows[:-1]).cumsum(0)])
        runs = torch.empty_like(runs).scatter_(0, order, runs)
        return torch.zeros_like(self.terms).index_add_(0, runs, self.terms).index_select(0, runs[self.chosen])


def sketch(rows: Tensor, terms: Tensor) -> Tensor:
    """The projections of the table's gradient, as `sketches.sketch` has them, then a norm.

    Rounding errors scale with that norm. It is the terms' own, or that of their sum where they add up to more.
    """
    if (built := kernel.best()) and kernel.is_vector(rows):
        return built.sketch_terms(rows, terms.contiguous())
    projections = (terms[:, :-1] * index_weights(rows, 0)).sum(0)
    norm = torch.maximum(terms[:, -1].norm(), projections.norm() / PROJECTIONS**0.5)
    return torch.cat([projections, norm[None]])


def most_repeats(ids: Tensor, rows: int) -> Tensor:
    """It takes one number for each of the table's rows."""
    return ids.new_zeros(rows).index_add_(0, ids.clamp(0, rows - 1), torch.ones_like(ids)).max()


def _bag_of_each(lengths: Tensor, count: int) -> Tensor:
    """`repeat_interleave` would make a GPU fail on lengths that do not fit the ids."""
    ends = lengths.clamp(0, count).cumsum(0)[:-1].clamp_(max=count)
    return ends.new_zeros(count + 1).index_add_(0, ends, torch.ones_like(ends))[:count].cumsum(0)
