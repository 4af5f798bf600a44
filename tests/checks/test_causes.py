"""A warning never hides an error, and the heat map shows only the differences that a finding confirms."""

from rig.store.events import AfterUpdate, BeforeUpdate, FinalParameter, Gradient, Loss
from tests.checks.pairs import Found, expect
from tests.checks.stored import BIAS, WEIGHT, ddp, unwrapped

MASK = Found("step.non-finite", BIAS, severity="warning", remedy="Before the first update")


def masked():
    return ddp().change(BeforeUpdate, BIAS, step=0, finite=False)


def test_a_mask_does_not_hide_a_gradient_that_is_not_finite():
    expect(masked().change(Gradient, WEIGHT, step=2, peak=None).judge(), Found("gradient.non-finite", WEIGHT, 2), MASK)


def test_a_mask_does_not_hide_a_loss_that_is_not_finite():
    expect(masked().change(Loss, step=[2, 3], value=None).judge(), Found("gradient.non-finite", None, 2), MASK)


def test_a_write_after_training_does_not_hide_diverged_weights():
    run = ddp().change(FinalParameter, WEIGHT, rank=1, weights=None, rewritten="loaded")
    report = run.change(FinalParameter, BIAS, rank=1, weights="other").judge()
    expect(report, Found("step.weights-differ", BIAS), Found("step.weights-differ", WEIGHT, severity="warning"))


def test_the_heat_map_hides_a_difference_that_is_intended():
    def rows(**plan):
        run = unwrapped(**plan).change(AfterUpdate, BIAS, rank=1, step=[2, 3], weights="other")
        return run.judge().heat_map.rows[BIAS]

    assert (rows(), rows(rank_local=[BIAS])) == ("==?w", "==--")
