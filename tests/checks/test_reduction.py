"""The reduction family on built journals: is each combined gradient the mean of the local ones?"""

import pytest

from rig.store.events import Reduced, Reduction
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import TABLE, ddp, unwrapped

BY_USER = {"severity": "warning", "remedy": "By hand or in a communication hook"}


def scaled(run, factor, name=TABLE, step=1, rank=None):
    for each in run.find(Reduction, name, rank=rank, step=step):
        each.reduced = [factor * number for number in each.reduced]
    return run


@pair(Found("reduction.not-the-mean", TABLE, 1, [0, 1, 2], says="summed, not averaged"))
def test_gradients_are_summed(faulty):
    return scaled(ddp(ranks=3), 3 if faulty else 1)


@pair(Found("reduction.not-the-mean", TABLE, 1, [0, 1]), leads_to=["reduction.not-the-mean"])
def test_an_error_above_fp32s_rounding(faulty):
    return scaled(ddp(), 1.0001 if faulty else 1.00001, name=None)


@pair(Found("reduction.not-the-mean", TABLE, 1, [0, 1]))
def test_an_error_above_bf16s_rounding(faulty):
    return scaled(ddp().change(Reduction, dtype="bfloat16"), 1.1 if faulty else 1.02)


@pair(Found("reduction.not-the-mean", TABLE, 1, [0, 1]))
def test_repeated_rows_widen_the_tolerance(faulty):
    return scaled(ddp().change(Reduction, TABLE, repeats=1 if faulty else 1000), 1.0003)


@pair(Found("reduction.not-the-mean", TABLE, 1, [0, 1], says="off the mean"))
def test_one_ranks_gradient_is_left_out(faulty):
    run = ddp()
    first = run.find(Reduction, TABLE, rank=0, step=1)[0]
    return run.change(Reduction, TABLE, step=1, reduced=first.local if faulty else first.reduced)


@pair(Found("reduction.not-the-mean", TABLE, 1, **BY_USER), otherwise=[Found("reduction.not-the-mean", TABLE)])
def test_in_a_communication_hook_it_is_a_warning(faulty):
    return scaled(ddp(), 2).change(Reduced, by="a communication hook" if faulty else "DDP")


@pair(Found("reduction.not-the-mean", TABLE, 1, [0, 1], says="averaged twice", **BY_USER))
def test_by_hand_only_a_factor_of_the_world_size_counts(faulty):
    """Clipping before the update gives any other factor."""
    return scaled(unwrapped(), 0.5 if faulty else 0.4)


def test_gradients_that_differ_by_rank_are_left_to_the_step_family():
    report = scaled(ddp(), 2, rank=1).judge()
    expect(report)
    assert "differ by rank" in skipped(report, "reduction")


def test_an_overflow_is_left_to_the_scaler():
    expect(ddp().change(Reduction, TABLE, step=1, reduced=[None] * 5).judge())


@pytest.mark.parametrize("steps", [1, 12])
def test_a_reduction_that_one_rank_did_not_record_is_named(steps):
    report = ddp(steps=steps).drop(Reduction, name=TABLE, rank=1, step=0).judge()
    assert f"some reductions of {TABLE}" in skipped(report, "reduction")


def test_a_vanishing_gradient_has_no_norm_to_measure_its_rounding_by():
    run = ddp().change(Reduction, step=1, local=[1e-45, 0.0, 0.0, 0.0, 0.0], reduced=[0.0, 1e-45, 0.0, 0.0, 0.0])
    expect(run.judge())
