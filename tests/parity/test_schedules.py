"""The course of the learning rate, and the optimizer's other settings."""

import pytest

from rig.parity.schedules import compare
from rig.store.parity import Mismatch
from rig.store.traces import StepTrace, Trace

RATES = [0.1, 0.05, 0.025]


def trace(rates=RATES, stepped=(1, 0), oversize=False, **settings):
    steps = [StepTrace(settings={"w": {"lr": rate, **settings}}, scheduler_steps=stepped) for rate in rates]
    return Trace(steps=steps, oversize=oversize)


def said(got, want):
    return [(each.kind, each.certain) if isinstance(each, Mismatch) else each.what for each in compare(got, want)]


@pytest.mark.parametrize("rates", [RATES, [0.0, 0.1, 0.2], RATES[:1], []])
def test_equal_schedules(rates):
    assert compare(trace(rates), trace(rates)) == []


def test_a_scaled_rate_is_only_mentioned():
    assert said(trace([2 * each for each in RATES], initial_lr=0.2), trace(initial_lr=0.1)) == ["the learning rate"]


def test_another_course():
    (mismatch,) = compare(trace([0.2, 0.1, 0.025]), trace())
    assert (mismatch.kind, mismatch.certain, mismatch.step, mismatch.factors) == ("schedule", False, 2, (2, 1))


@pytest.mark.parametrize("want", [trace(oversize=True), trace(stepped=(1, 2))], ids=["larger batch", "library"])
def test_another_course_that_has_a_healthy_reason_is_only_mentioned(want):
    assert said(trace([0.1] * 3), want) == ["the schedule of the learning rate"]


@pytest.mark.parametrize("oversize", [False, True])
def test_a_scheduler_that_is_stepped_more_often(oversize):
    (mismatch,) = compare(trace(stepped=(2, 0)), trace(oversize=oversize))
    assert (mismatch.kind, mismatch.step, mismatch.factors) == ("scheduler-steps", 1, (2, 1))
    assert mismatch.certain is not oversize


def test_a_rate_that_is_zero_only_in_one_process_is_mentioned():
    assert said(trace([0.1] * 3), trace([0.1, 0.0, 0.0])) == ["the optimizer's lr"]


def test_another_setting_that_differs_is_mentioned():
    got, want = trace(weight_decay=0.2, betas=(0.9, 0.99)), trace(weight_decay=0.1, betas=(0.9, 0.99))
    assert said(got, want) == ["the optimizer's weight_decay"]
