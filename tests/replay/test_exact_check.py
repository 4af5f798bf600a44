"""ExactCheck on each form of lookup and product: it accepts torch's kernels, and reports a wrong result."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rig.replay.exact_check import ExactCheck
from rig.workloads.duplicate_indices import DuplicateIndices
from tests.toys import LastDuplicateWins, Net, Toy, roots, sparse

IDS = torch.tensor([1, 2, 2, 0, 5, 2, 7, 0, 0, 1, 9, 2])


def exceeded(compute, model=None):
    """Whether each comparison that the check made exceeds its threshold."""
    check = ExactCheck(model or nn.Module(), None)
    with check.intercepting():
        output = compute()
        output.backward(torch.randn_like(output))
        check.after_backward(None)
    assert check.skipped == {}
    return {each.what: each.exceeds for each in check.differences}


def torch_bag(*args, **kwargs):
    return F.embedding_bag(*args, **kwargs)  # looked up at the call, as a model's is


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"scale_grad_by_freq": True}])
def test_embedding(options, padding_idx, dtype):
    table, options = nn.Embedding(10, 3, padding_idx, **options, dtype=dtype), {**options, "padding_idx": padding_idx}
    right = {"lookup's output": False, "lookup's gradient": False}
    assert exceeded(lambda: table(IDS.view(3, 4)), table) == right
    assert exceeded(lambda: F.embedding(IDS, table.weight, **options)) == right


@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
@pytest.mark.parametrize("form", ["rows", "offsets", "last offset"])
def test_embedding_bag(form, mode):
    for padding_idx, is_sparse in itertools.product([None, 0], [False, True][: 1 + (mode != "max")]):
        options = {"padding_idx": padding_idx, "sparse": is_sparse, "include_last_offset": form == "last offset"}
        options["mode"] = mode.replace("weighted", "sum")
        table, ids = nn.EmbeddingBag(10, 3, **options), IDS.view(3, 4) if form == "rows" else IDS
        offsets = {"rows": None, "offsets": torch.tensor([0, 3, 3, 7]), "last offset": torch.tensor([0, 3, 3, 12])}
        weights = torch.rand(ids.shape, requires_grad=True) if mode == "weighted" else None
        given = {"offsets": offsets[form], "per_sample_weights": weights}
        for compute in partial(table, ids, **given), partial(torch_bag, ids, table.weight, **given, **options):
            assert list(exceeded(compute, table).values()) == [False] * (2 + (mode == "weighted"))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bag_scaled_by_frequency_is_reported_exactly_where_torch_is_wrong(mode):
    """torch 2.13's CPU kernel is right only where all ids have one count."""
    table = nn.EmbeddingBag(10, 3, mode=mode, scale_grad_by_freq=True)
    for ids in torch.tensor([[1, 2], [2, 1]]), IDS.view(3, 4):
        plain = getattr(F.embedding(ids, table.weight, scale_grad_by_freq=True), mode)(1)
        right, own = (torch.autograd.grad(each.sum(), table.weight)[0] for each in (plain, table(ids)))
        assert list(exceeded(partial(table, ids), table).values()) == [False, not torch.allclose(own, right)]


def test_the_cpu_kernels_frequency_bug_is_not_reported_on_emulated_gpus(run):
    class ByFrequency(Toy):
        def model(self):
            return Net(sparse=False, scale_grad_by_freq=True)

    report = run(ByFrequency(), strategy="single", device="virtual", steps=1)
    assert (report.verdict, roots(report)) == ("pass", [])


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize(
    "product",
    [
        torch.sparse.mm,
        torch.mm,
        torch.spmm,
        lambda matrix, dense: matrix @ dense,
        lambda matrix, dense: dense.t() @ matrix,
        lambda matrix, dense: torch.sparse.addmm(torch.ones(4, 3), matrix, dense, alpha=2, beta=3),
    ],
)
def test_products(product, layout):
    matrix, dense = sparse(torch.randn(4, 4).relu(), layout), torch.randn(4, 3, requires_grad=True)
    assert list(exceeded(lambda: product(matrix, dense)).values()) == [False, False]


def test_the_gradient_of_a_trained_sparse_operand():
    matrix = torch.randn(4, 4).relu().to_sparse().requires_grad_()
    assert exceeded(lambda: torch.sparse.mm(matrix, torch.randn(4, 3)))["sparse product's gradient"] is False


@pytest.mark.parametrize("ignored", ["padding_idx", "per_sample_weights", "mode"])
def test_a_kernel_that_ignores_an_option_is_caught(ignored, monkeypatch):
    options = {"padding_idx": 0, "per_sample_weights": torch.rand(3, 4), "mode": "sum"}
    options = {"mode": "max"} if ignored == "mode" else options
    original = F.embedding_bag
    wrong = {**options, ignored: "mean" if ignored == "mode" else None}
    monkeypatch.setattr(F, "embedding_bag", lambda input, weight, **_: original(input, weight, **wrong))
    weight = torch.randn(10, 3, requires_grad=True)
    assert all(exceeded(lambda: F.embedding_bag(IDS.view(3, 4), weight, **options)).values())


@pytest.mark.parametrize("strategy", ["single", "dp", "ddp"])
def test_duplicate_indices_fails_with_a_lookup_that_drops_duplicates(strategy, run):
    class Dropping(DuplicateIndices):
        def model(self):
            F.embedding = lambda input, weight, *args, **kwargs: LastDuplicateWins.apply(weight, input)
            return super().model()

    report = run(Dropping(), strategy=strategy, steps=1)
    assert roots(report) == [("error", "parity.wrong-kernel", "table.weight")], str(report)
