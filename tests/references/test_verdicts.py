"""What parity says where it cannot compare, and what a user's tolerance changes."""

from tests.checks import test_healthy as healthy
from tests.faults.parity import MeanOverOwnLabels, ScaledByTheWrapper
from tests.toys import Toy, roots


def test_gradients_that_are_all_zero_are_no_pass(run):
    class Flat(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * 0

    report = run(Flat(), steps=2)
    assert (report.verdict, report.checks["parity"].status) == ("incomplete", "not_checked")
    assert "all zero" in report.checks["parity"].skipped[-1].reason


def test_a_tolerance_can_loosen_the_rule(run):
    assert run(ScaledByTheWrapper(), strategy="single", steps=1, tolerance=0.02).verdict == "pass"
    assert run(ScaledByTheWrapper(), strategy="single", steps=1, tolerance=0.005).verdict == "fail"


def test_dropout_and_batch_norm_do_not_hide_a_wrong_weighting(run):
    class Both(MeanOverOwnLabels):
        model = healthy.NormsAndDropout.model

    assert [root[1] for root in roots(run(Both(), steps=1))] == ["parity.global-batch-differs"]


def test_a_world_size_that_is_written_into_a_reduction_is_not_checked(run):
    [reason] = [
        each.reason
        for each in run(healthy.OwnAllReduce(), steps=1).checks["parity"].skipped
        if each.what == "global batch"
    ]
    assert "divides its gradients by 2" in reason


def test_switched_off_is_not_checked(run):
    result = run(Toy(), strategy="single", steps=1, parity=False).checks["parity"]
    assert (result.status, result.skipped[0].reason) == ("not_checked", "it is switched off")
