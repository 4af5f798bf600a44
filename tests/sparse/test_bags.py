"""The gradient that bags imply, against autograd's, with each kernel and with none."""

import pytest
import torch

from rig.sparse import bags, kernel
from rig.sparse.sketches import sketch


@pytest.fixture(params=[*kernel.load(), None], ids=lambda each: each.name if each else "torch")
def built(request, monkeypatch):
    monkeypatch.setattr(kernel, "best", lambda: request.param)


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_the_sketch_is_that_of_the_tables_gradient(built, mode, weighted):
    generator = torch.Generator().manual_seed(0)
    ids, lengths = torch.tensor([4, 0, 4, 8, 4, 1]), torch.tensor([0, 3, 1, 0, 2])
    weights = torch.randn(6, generator=generator) if weighted else None
    table, gradient = torch.zeros(9, 8, requires_grad=True), torch.randn(5, 8, generator=generator)
    offsets = lengths.cumsum(0) - lengths
    torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights).backward(gradient)
    feature = bags.Bags(ids, lengths, weights, mean=mode == "mean")
    terms = feature.terms(gradient[:, :4]) + feature.terms(gradient[:, 4:], first_column=4)
    torch.testing.assert_close(bags.sketch(ids, terms)[:-1].float(), sketch(table.grad)[:-1])
    assert bags.most_repeats(ids, 9) == 3


def terms_and_sketches():
    """Also of lengths that do not fit the ids, ids of no row, and gradients that are slices or not finite."""
    generator, results = torch.Generator().manual_seed(1), []
    for width, scale in [(1, 1), (3, 1e-30), (4, 1e30), (13, torch.nan), (64, 1)]:
        for lengths in ([2, 0, 3], [0, 0, 0], [9, 1, 1], [-4, 2, 1], [2**63 - 1, 2**63 - 1, -(2**63)], None):
            ids = torch.tensor([7, -1, 2**63 - 1, -(2**63), 7][: 5 if lengths else 3])
            gradient = (scale * torch.randn(3, width + 2, generator=generator))[:, 2:]
            feature = bags.Bags(ids, lengths and torch.tensor(lengths), mean=width % 2 == 1)
            terms = feature.terms(gradient, first_column=4093)
            results += [terms, bags.sketch(ids, terms)]
    return results


def test_each_kernel_gives_the_terms_of_the_definition(built, monkeypatch):
    got = terms_and_sketches()
    monkeypatch.setattr(kernel, "best", lambda: None)
    torch.testing.assert_close(got, terms_and_sketches(), rtol=1e-9, atol=0, equal_nan=True)


def check_updates(divided, dtype=torch.float32, shards=1):
    generator, height, rate = torch.Generator().manual_seed(2), 40, 0.5
    for width, scale in [(1, 1), (6, 1e-12), (64, 1e12)]:
        rows, starts = torch.randint(height, (64,), generator=generator), [8 + 100 * each for each in range(shards)]
        outputs, table = (scale * torch.randn(count, width, generator=generator) for count in (64, height))
        by_shard = torch.stack([bags.Bags(rows).terms(outputs, start) for start in starts])
        terms, table = by_shard[rows * shards // height, torch.arange(64)], table.to(dtype)
        divisors = 0.5 + torch.rand(height, width if divided == "by value" else 1, generator=generator)
        step = rate * torch.zeros(height, width).index_add_(0, rows, outputs) / (divisors if divided else 1)
        sample = rows[chosen := slice(1, None, 3)]
        update = bags.Update(rows, terms, rate, starts, chosen, table[sample], divisors[sample] if divided else None)
        assert update.first_wrong((table - step).to(dtype)) == height
        step[sorted(set(range(height)) - set(sample.tolist()))] = scale
        assert update.first_wrong((table - step).to(dtype)) == height
        for row in (sample.max(), sample.min()):
            step[row] *= 1.5 if dtype is torch.float32 else 200
            assert update.first_wrong((table - step).to(dtype)) == row


@pytest.mark.parametrize("divided", [None, "by row", "by value"])
def test_the_first_sampled_row_that_moved_wrongly_is_found(built, divided):
    check_updates(divided)


def test_rounding_to_bfloat16_and_column_shards_are_allowed_for():
    check_updates("by row", torch.bfloat16)
    check_updates("by value", shards=2)
