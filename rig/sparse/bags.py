"""The gradient that a lookup implies for its table, at a cost of a few numbers for each id."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rig.sparse.sketches import PROJECTIONS, index_weights, project_rows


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
        count, ends = len(self.ids), self.lengths.cumsum(0)[:-1]
        begun = ends.new_zeros(count + 1).index_add_(
            0, ends.clamp_(0, count), torch.ones_like(ends)
        )  # bags, at each id
        terms = terms.index_select(0, begun[:count].cumsum(0))
        if self.weights is not None:
            terms *= self.weights[:, None]
            terms[:, -1].abs_()
        return terms


def sketch(rows: Tensor, terms: Tensor) -> Tensor:
    """The projections of the table's gradient, as `sketches.sketch` has them, then a norm.

    Rounding errors scale with that norm. It is the terms' own, or that of their sum where they add up to more.
    """
    projections = (terms[:, :-1] * index_weights(rows, 0)).sum(0)
    norm = torch.maximum(terms[:, -1].norm(), projections.norm() / PROJECTIONS**0.5)
    return torch.cat([projections, norm[None]])


def sums(rows: Tensor, order: Tensor, terms: Tensor, chosen: slice) -> Tensor:
    """For each of `rows[chosen]`, the sum of all terms of that row. `rows` and `order` are the result of a sort."""
    runs = torch.cat([rows.new_zeros(1), (rows[1:] != rows[:-1]).cumsum(0)])
    totals = torch.zeros_like(terms).index_add_(0, runs, terms.index_select(0, order))
    return totals.index_select(0, runs[chosen])


def most_repeats(ids: Tensor, rows: int) -> Tensor:
    """It takes one number for each of the table's rows, and does not wait for a GPU."""
    return ids.new_zeros(rows).index_add_(0, ids.clamp(0, rows - 1), torch.ones_like(ids)).max()
