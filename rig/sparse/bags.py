"""The gradient that a lookup implies for its table, at a cost of a few numbers for each id."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rig.sparse.sketches import PROJECTIONS, index_weights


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
        values = gradient.detach().double()
        terms = torch.cat([project_rows(values, first_column), values.norm(dim=1, keepdim=True)], 1)
        if self.lengths is None:
            return terms
        if self.mean:
            terms /= self.lengths.clamp(min=1)[:, None]
        # `repeat_interleave` would make a GPU fail on lengths that do not fit the ids.
        positions = torch.arange(len(self.ids), device=terms.device)
        terms = terms[torch.searchsorted(self.lengths.cumsum(0), positions, right=True).clamp_(max=len(terms) - 1)]
        if self.weights is not None:
            terms *= self.weights[:, None]
            terms[:, -1].abs_()
        return terms


def project_rows(values: Tensor, first_column: int) -> Tensor:
    columns = torch.arange(first_column, first_column + values.shape[1], device=values.device)
    return values @ index_weights(columns, 1).to(values.dtype)


def sketch(rows: Tensor, terms: Tensor) -> Tensor:
    """The projections of the table's gradient, as `sketches.sketch` has them, then a norm.

    Rounding errors scale with that norm. It is the terms' own, or that of their sum where they add up to more.
    """
    projections = (terms[:, :-1] * index_weights(rows, 0)).sum(0)
    norm = torch.maximum(terms[:, -1].norm(), projections.norm() / PROJECTIONS**0.5)
    return torch.cat([projections, norm[None]])


def sums(wanted: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """The sum of the terms of each of some rows. `wanted` is sorted, and may have repeats."""
    places = torch.searchsorted(wanted, rows).clamp_(max=len(wanted) - 1)
    own = terms.where((wanted[places] == rows)[:, None], 0)
    return terms.new_zeros(len(wanted), terms.shape[1]).index_add_(0, places, own)[torch.searchsorted(wanted, wanted)]


def most_repeats(ids: Tensor, rows: int) -> Tensor:
    """It takes one number for each of the table's rows, and does not wait for a GPU."""
    return ids.new_zeros(rows).index_add_(0, ids.clamp(0, rows - 1), torch.ones_like(ids)).max()
