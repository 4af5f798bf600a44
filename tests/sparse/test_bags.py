"""The gradient that bags imply, against autograd's."""

import pytest
import torch

from rig.sparse import bags
from rig.sparse.sketches import project_rows, sketch


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_the_sketch_and_the_sums_are_those_of_the_tables_gradient(mode, weighted):
    generator = torch.Generator().manual_seed(0)
    ids, lengths = torch.tensor([4, 0, 4, 8, 4, 1]), torch.tensor([0, 3, 1, 0, 2])
    weights = torch.randn(6, generator=generator) if weighted else None
    table, gradient = torch.zeros(9, 8, requires_grad=True), torch.randn(5, 8, generator=generator)
    offsets = lengths.cumsum(0) - lengths
    torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights).backward(gradient)
    feature = bags.Bags(ids, lengths, weights, mean=mode == "mean")
    terms = feature.terms(gradient[:, :4]) + feature.terms(gradient[:, 4:], first_column=4)
    torch.testing.assert_close(bags.sketch(ids, terms)[:-1].float(), sketch(table.grad)[:-1])
    sums = bags.sums(*ids.sort(), terms, slice(1, None, 2))
    torch.testing.assert_close(sums[:, :-1].float(), project_rows(table.grad[[1, 4, 8]], 0))
    assert bags.most_repeats(ids, 9) == 3
