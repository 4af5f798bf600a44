import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import rig
from tests.toys import LAYOUTS, Net, sparse


def complaint(assertion, *arguments, **keywords):
    with pytest.raises(AssertionError) as caught:
        assertion(*arguments, **keywords)
    return str(caught.value)


def trained(device, seed=0):
    torch.manual_seed(seed)
    model = Net().to(device)
    optimizer = torch.optim.Adagrad(model.parameters())
    model(torch.tensor([[1, 2]], device=device)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_close_names_the_tensor_and_its_rows():
    dense = torch.zeros(9, 2)
    dense[[3, 7], 1] = torch.tensor([1.0, 5.0])
    assert complaint(rig.assert_close, {"grad": dense.to_sparse(1)}, {"grad": dense * 0}, rtol=0, atol=0) == (
        "Not close:\n  grad differs in rows 3, 7 (2 elements); "
        "most at [7, 1], which is 5.0 in actual and 0.0 in expected"
    )


@pytest.mark.parametrize(
    ("actual", "expected", "said"),
    [
        (torch.ones(2), torch.ones(1), "has shape [2] in actual and [1] in expected"),
        (torch.ones(1), torch.ones(1).double(), "has dtype torch.float32 in actual"),
        ([1, 2], [1], "[1] is only in actual"),
        ({"a": []}, {}, "a is only in actual"),
        (None, torch.ones(2), "is None in actual and a tensor of shape [2] in expected"),
        (torch.tensor(2**60), torch.tensor(2**60 + 1), "1152921504606846977 in expected"),
        (torch.tensor(float("nan")), float("nan"), "is nan"),
        (torch.sparse_coo_tensor([[5]], [0.0], (3,), check_invariants=False), torch.zeros(3), "index 5 is outside"),
    ],
    ids=range(8),
)
def test_close_refuses(actual, expected, said):
    assert said in complaint(rig.assert_close, actual, expected)


def test_close_accepts():
    rig.assert_close(None, None)
    rig.assert_close({"a": torch.ones(2), "b": None}.items(), {"a": torch.ones(2), "b": None}.items())
    rig.assert_close([torch.tensor(0.1), np.ones(2), "a"], (0.1, torch.ones(2).double(), "a"))
    rig.assert_close(torch.ones(1), torch.ones(1).half(), check_dtype=False)
    rig.assert_close(torch.tensor(float("nan")), float("nan"), equal_nan=True)
    rig.assert_close(trained("cpu"), trained("cpu"))
    assert "table.weight.sum differs in rows 1, 2" in complaint(rig.assert_close, trained("cpu"), trained("cpu", 1))


def test_bad_arguments():
    for call in (
        lambda: rig.assert_close(object(), 1),
        lambda: rig.assert_close(1, 1, rtol=-1),
        lambda: rig.assert_close([None, None], [None, None]),
        lambda: rig.assert_close(nn.ReLU(), nn.Tanh()),
        lambda: rig.assert_close(torch.ones(1, device="meta"), torch.ones(1)),
        lambda: rig.assert_same_across_ranks(torch.ones(1)),
        lambda: rig.assert_placement([]),
        lambda: rig.assert_placement(torch.ones(1), "gpu"),
    ):
        with pytest.raises(rig.UsageError):
            call()


@pytest.mark.distributed(world_size=3, device="virtual", backend=["gloo", "nccl"])
def test_same_across_ranks(rank, device):
    same, dense = rig.assert_same_across_ranks, torch.eye(4, device=device)
    for layouts in (LAYOUTS[:3], LAYOUTS[3:]):
        same(sparse(dense, layouts[rank]))
    same(torch.tensor(float("nan"), device=device))
    same(dense + rank * 1e-4, atol=1e-3)
    model, optimizer = trained(device)
    model.norm = nn.BatchNorm1d(1)
    model.norm.running_mean += rank
    same([model, optimizer])
    assert "norm.running_mean differs" in complaint(same, model.state_dict())
    if rank == 0:
        model.table.weight.data[[4, 9]] += 1
        optimizer.param_groups[0]["lr"] = 1.0
        model.graph = sparse(dense, "csr")
    assert re.fullmatch(
        r"The ranks disagree:\n"
        r"  model.table.weight differs in rows 4, 9 \(8 elements\); most at .* on rank 0 and .* on ranks 1, 2\n"
        r"  model.graph is missing on ranks 1, 2\n"
        r"  optimizer.param_groups\[0\].lr is 1.0 on rank 0 and 0.01 on ranks 1, 2",
        complaint(same, {"model": model, "optimizer": optimizer}),
    )
    same(model, ignore=["table", "graph"])
    group = dist.new_group([1, 2])
    if rank:
        same(model, group=group)
        assert "is 2 on rank 2 and 1 on rank 1" in complaint(same, rank, group=group)
    model.zero_grad()
    for nothing in (iter([]), [each.grad for each in model.parameters()]):
        with pytest.raises(rig.UsageError, match="nothing to compare"):
            same(nothing)


@pytest.mark.distributed(device="virtual")
def test_placement_names_the_rank(rank, device):
    model, optimizer = trained(device)
    rig.assert_placement([nn.parallel.DistributedDataParallel(model), optimizer], "cuda")
    model.graphs = [torch.eye(2).to_sparse_csr()]
    assert complaint(rig.assert_placement, model, device) == (
        f"Misplaced on rank {rank}; all should be on cuda:{rank}:\n  graphs[0] (CSR) is on cpu"
    )


def test_placement_sees_optimizer_state_that_stayed_behind(virtual_gpus):
    virtual_gpus(2)
    model, optimizer = trained("cuda:0")
    model.zero_grad()
    model.to("cuda:1")
    rig.assert_placement(model, 1)
    assert "table.weight.sum (dense) is on cuda:0" in complaint(rig.assert_placement, [model, optimizer])
