"""The workloads in plain torch, with no part of the rig between them and the result."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from rig.workloads.sparse_matrix import LAYOUTS, SparseMatrix
from rig.workloads.spmm import matrix_3x4

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def loss_and_gradients(workload, model, batch):
    model.zero_grad()
    loss = workload.loss(model, batch)
    loss.backward()
    return {"loss": loss.detach()} | {name: weight.grad.to_dense() for name, weight in model.named_parameters()}


def mean_over_ranks(workload, model, step, world_size):
    ranks = [loss_and_gradients(workload, model, workload.batch(step, rank, world_size)) for rank in range(world_size)]
    return {name: sum(rank[name] for rank in ranks) / world_size for name in ranks[0]}


@pytest.mark.parametrize("step", range(3))
def test_the_mean_over_ranks_is_the_global_loss_and_gradient(healthy, step):
    model = healthy.model()
    whole = loss_and_gradients(healthy, model, healthy.batch(step, 0, 1))
    for world_size in range(2, 9):
        torch.testing.assert_close(mean_over_ranks(healthy, model, step, world_size), whole, rtol=1e-4, atol=1e-5)


def test_every_parameter_has_a_gradient_that_is_not_zero_and_sparse_tables_a_sparse_one(healthy):
    model = healthy.model()
    healthy.loss(model, healthy.batch(0, 0, 1)).backward()
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            assert weight.grad.to_dense().any()
            assert weight.grad.is_sparse == getattr(module, "sparse", False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_move_and_stay_finite(healthy, dtype):
    def cast(leaf):
        return leaf.to(dtype) if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf

    model = healthy.model().to(dtype)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizers = healthy.optimizers(model)
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    for step in range(3):
        healthy.train_step(model, optimizers, tree_map(cast, healthy.batch(step, 0, 1)))
    after = nn.utils.parameters_to_vector(model.parameters())
    assert after.isfinite().all()
    assert not torch.equal(after, before)


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_a_duplicated_rows_gradient_is_exactly_its_count(build, world_size):
    workload = build("duplicate_indices")
    model = workload.model()
    assert workload.counts[0] == 20481
    for step, count in enumerate(workload.counts):
        lookups = workload.batch(step, 0, 1)[0].bincount(minlength=workload.rows)
        assert lookups.max() == count
        gradient = mean_over_ranks(workload, model, step, world_size)["table.weight"]
        assert torch.equal(gradient, lookups.float().unsqueeze(1).expand_as(gradient))


def test_padding_through_data_has_the_same_loss_and_breaks_backward(build):
    losses = []
    for workload in build("trees"), build("trees_padded_through_data"):
        torch.manual_seed(0)
        losses.append(workload.loss(workload.model(), workload.batch(0, 0, 1)))
    assert torch.equal(*losses)
    with pytest.raises(RuntimeError, match=r"CatBackward0 .* index 1 - got \[85, 1, 512\] .* \[57, 1, 512\]"):
        losses[1].backward()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_sparse_matrix_multiplies_as_the_dense_one_does(layout, dtype):
    dense, x = matrix_3x4().to_dense().to(dtype), torch.arange(8, dtype=dtype).reshape(4, 2).requires_grad_()
    product = SparseMatrix(matrix_3x4(), layout).to(dtype)(x)
    product.sum().backward()
    torch.testing.assert_close(product, dense @ x)
    torch.testing.assert_close(x.grad, dense.T @ torch.ones(3, 2, dtype=dtype))


@pytest.mark.parametrize("layout", [torch.sparse_bsr, torch.sparse_bsc])
@pytest.mark.filterwarnings("ignore:Sparse BS. tensor support is in beta")
def test_torch_cannot_train_through_a_block_layout_on_a_cpu(layout):
    matrix = torch.eye(4).to_sparse(layout=layout, blocksize=(2, 2))
    with pytest.raises(RuntimeError, match=r"not implemented for Strided \+ SparseBsc @ Strided"):
        torch.sparse.mm(matrix, torch.ones(4, 2, requires_grad=True)).sum().backward()


def test_the_gcn_has_the_karate_clubs_78_friendships(build):
    adjacency = build("gcn").model().adjacency(torch.eye(34))
    assert torch.equal(adjacency, adjacency.T)
    assert adjacency.triu(1).count_nonzero() == 78
    assert torch.linalg.eigvalsh(adjacency).max().item() == pytest.approx(1)
