"""What no update has read is read at the end, also of a model that is freed before it."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rig
from tests.toys import Net, roots

TWO_RANKS = pytest.mark.distributed(world_size=2, device="cpu")


def fit(rank, meddle=lambda step, net, optimizer: None, frozen=False, afterwards=lambda net: None, rows=100_000):
    """As a script's `main` does, it keeps nothing."""
    net = Net(rows=rows)
    net.table.requires_grad_(not frozen)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD([each for each in net.parameters() if each.requires_grad], 0.01)
    for step in range(6):
        optimizer.zero_grad()
        model(torch.tensor([[step, 7 + rank]])).square().mean().backward()
        meddle(step, net, optimizer)
        optimizer.step()
    afterwards(net)
    return weakref.ref(net.table)


@TWO_RANKS
@pytest.mark.parametrize(
    ("rates", "code"),
    [((0.01, 0.01), None), ((0.01, 0.5), "step.weights-differ"), ((float("nan"),) * 2, "step.non-finite")],
)
def test_a_fault_after_the_last_checked_step(rates, code, rank, tmp_path):
    def meddle(step, net, optimizer):
        optimizer.param_groups[0]["lr"] = rates[rank] if step == 5 else 0.01

    with rig.watch(out=tmp_path, every=4) as watch:
        fit(rank, meddle)
    assert {each[1] for each in roots(watch.report)} == {code} - {None}
    assert code is None or "head.bias" in {each.tensor for each in watch.report.findings}


@TWO_RANKS
@pytest.mark.parametrize("flipped", [False, True])
def test_a_flipped_bit_in_a_frozen_table(flipped, rank, tmp_path):
    def meddle(step, net, optimizer):
        net.table.weight.data.view(torch.int32)[-7, 3] ^= flipped and rank and step == 3

    with rig.watch(out=tmp_path) as watch:
        assert fit(rank, meddle, frozen=True)() is None
    assert roots(watch.report) == [("error", "step.weights-differ", "table.weight")] * flipped


@TWO_RANKS
@pytest.mark.parametrize("flipped", [False, True])
def test_a_flipped_bit_that_a_load_spreads_to_all_ranks_before_any_update_reads_it(flipped, rank, tmp_path):
    def meddle(step, net, optimizer):
        net.table.weight.data.view(torch.int32)[100, 3] ^= flipped and not rank and step == 1
        if step == 2:
            torch.distributed.broadcast_object_list(saved := [net.state_dict()])
            net.load_state_dict(saved[0])

    with rig.watch(out=tmp_path) as watch:
        fit(rank, meddle, rows=400_000)
    assert roots(watch.report) == [("error", "step.weights-differ", "table.weight")] * flipped


@TWO_RANKS
@pytest.mark.parametrize("frozen", [False, True])
def test_one_ranks_last_model_is_not_held_to_anothers_earlier_one(frozen, rank, tmp_path):
    def load_the_best(net):
        if rank == 0:
            net.load_state_dict(Net(rows=100_000).state_dict())

    with rig.watch(out=tmp_path, every=4) as watch:
        fit(rank, frozen=frozen)
        fit(rank, frozen=frozen, afterwards=load_the_best)
    assert (watch.report.verdict, roots(watch.report)) == ("pass", [])


@TWO_RANKS
def test_each_of_several_models_under_one_name_is_compared(rank, tmp_path):
    def meddle(step, net, optimizer):
        net.table.weight.data.view(torch.int32)[-7, 3] ^= rank and step == 3

    with rig.watch(out=tmp_path) as watch:
        assert fit(rank, meddle, frozen=True)() is None
        fit(rank, frozen=True)
    assert roots(watch.report) == [("error", "step.weights-differ", "table.weight")]


@TWO_RANKS
@pytest.mark.parametrize("loads", [False, True])
def test_a_last_gradient_that_is_never_applied_is_no_update(loads, rank, tmp_path):
    def afterwards(net):
        net(torch.tensor([[rank]])).sum().backward()
        if loads and rank == 0:
            net.load_state_dict(Net(rows=100_000).state_dict())
        elif rank == 0:
            net.head.bias.data.add_(1)

    with rig.watch(out=tmp_path) as watch:
        fit(rank, afterwards=afterwards)
    assert roots(watch.report) == [("warning", "step.weights-differ", "head.bias")] * (not loads)


@TWO_RANKS
def test_nan_that_is_written_after_the_last_update(rank, tmp_path):
    with rig.watch(out=tmp_path) as watch:
        fit(rank, afterwards=lambda net: net.head.bias.data.fill_(float("nan")))
    assert roots(watch.report) == [("error", "step.non-finite", "head.bias")]


def test_a_model_that_is_freed_before_its_optimizer(tmp_path):
    with rig.watch(out=tmp_path) as watch:
        net = Net(rows=100_000)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        net(torch.tensor([[1, 2]])).sum().backward()
        optimizer.step()
        net.table.weight.data[-7, 3] = torch.nan
        del net
    assert roots(watch.report) == [("error", "step.non-finite", "table.weight")]


def test_a_gradient_that_is_zero_only_at_the_checked_steps(tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    nn.init.zeros_(net[1].weight)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with rig.watch(out=tmp_path, every=100, strict=True) as watch:
        for _ in range(3):
            optimizer.zero_grad()
            (net(torch.ones(2, 4)) - 1).square().mean().backward()
            optimizer.step()
    assert (watch.report.verdict, roots(watch.report)) == ("pass", [])


@TWO_RANKS
def test_an_optimizer_that_only_one_rank_has_freed(rank, tmp_path):
    with rig.watch(out=tmp_path) as watch:
        model = DistributedDataParallel(nn.Linear(4, 1))
        optimizers = [torch.optim.Adam(model.parameters())]
        model(torch.ones(4) + rank).backward()
        optimizers[0].step()
        del optimizers[:rank]
        gc.collect()
    assert (watch.report.verdict, roots(watch.report)) == ("pass", [])
