"""What parity says where it cannot compare, and what a user's tolerance changes."""

import numpy
import pytest
import torch

from tests.checks import test_healthy as healthy
from tests.faults.parity import MeanOverOwnLabels, ScaledByTheWrapper
from tests.toys import Toy, roots, world_size


def test_all_zero_gradients_do_not_pass(run):
    class Flat(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * 0

    report = run(Flat(), steps=2)
    assert (report.verdict, report.checks["parity"].status) == ("incomplete", "not_checked")
    assert "all zero" in report.checks["parity"].skipped[-1].reason


def test_the_users_tolerance_replaces_the_default(run):
    assert run(ScaledByTheWrapper(), strategy="single", steps=1, tolerance=0.02).verdict == "pass"
    assert run(ScaledByTheWrapper(), strategy="single", steps=1, tolerance=0.005).verdict == "fail"


def test_dropout_and_batch_norm_do_not_hide_a_wrong_weighting(run):
    class Both(MeanOverOwnLabels):
        model = healthy.NormsAndDropout.model

    assert [root[1] for root in roots(run(Both(), steps=1))] == ["parity.global-batch-differs"]


def test_a_reduction_with_a_hard_coded_world_size_is_not_checked(run):
    [reason] = [
        each.reason
        for each in run(healthy.OwnAllReduce(), steps=1).checks["parity"].skipped
        if each.what == "global batch"
    ]
    assert "divides its gradients by 2" in reason


def test_switched_off_is_not_checked(run):
    result = run(Toy(), strategy="single", steps=1, parity=False).checks["parity"]
    assert (result.status, result.skipped[0].reason) == ("not_checked", "it is switched off")


class KeepsAGenerator(MeanOverOwnLabels):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def batch(self, step, rank, world_size):
        torch.rand(1, generator=self.generator.manual_seed(step))
        return super().batch(step, rank, world_size)


class KeepsTheWorldSize(MeanOverOwnLabels):
    def model(self):
        self.num_gpus = world_size()
        return super().model()


@pytest.mark.parametrize("workload", [KeepsAGenerator, KeepsTheWorldSize])
def test_an_unused_generator_or_world_size_does_not_hide_a_fault(workload, run):
    assert [root[1] for root in roots(run(workload(), steps=1))] == ["parity.global-batch-differs"]


class NoiseFromAKeptGenerator(Toy):
    def __init__(self):
        super().__init__()
        self.generator = numpy.random.default_rng(0)

    def loss(self, model, batch):
        return super().loss(model, (batch[0], batch[1] + batch[1].new_tensor(self.generator.random(batch[1].shape))))


class NoiseFromANewGenerator(Toy):
    def loss(self, model, batch):
        noise = torch.rand(batch[1].shape, generator=torch.Generator().manual_seed(self.step))
        return super().loss(model, (batch[0], batch[1] + noise.to(batch[1])))


class WeighsByAKeptWorldSize(Toy):
    def model(self):
        self.world_size = world_size()
        return super().model()

    def loss(self, model, batch):
        output = model(batch[0])
        return (output - batch[1]).square().sum() * self.world_size / 24 + output.abs().mean()


class WeighsByAKeptShare(Toy):
    def model(self):
        self.world_size, self.share = world_size(), 24 // world_size()
        return super().model()

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().sum() / self.share


@pytest.mark.parametrize(
    ("workload", "reason"),
    [
        (NoiseFromAKeptGenerator, "random numbers"),
        (NoiseFromANewGenerator, "random numbers"),
        (WeighsByAKeptWorldSize, "`world_size` keeps"),
        (WeighsByAKeptShare, "`world_size` keeps"),
    ],
)
def test_a_generator_or_world_size_in_the_loss_leaves_the_global_batch_unchecked(workload, reason, run):
    report = run(workload(), steps=1)
    [skipped] = report.checks["parity"].skipped
    assert (report.verdict, skipped.what) == ("pass", "global batch")
    assert reason in skipped.reason


def test_in_batch_negatives_are_named_and_can_be_expected(run):
    class InBatch(Toy):
        def loss(self, model, batch):
            return (model(batch[0]) * batch[1].T).log_softmax(1).diagonal().mean().neg()

    [finding] = [each for each in run(InBatch(), steps=1).findings if each.severity == "error" and not each.caused_by]
    assert "in-batch negatives" in finding.fix
    assert run(InBatch(), steps=1, expect=finding.code).exit_code == 0
