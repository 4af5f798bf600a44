import pytest
import torch
from torch import nn

from tests.checks import test_healthy as healthy
from tests.toys import Net, Toy, TwoOptimizers, roots


class Scheduled(TwoOptimizers):
    def schedulers(self, optimizers):
        return torch.optim.lr_scheduler.StepLR(optimizers[1], step_size=10)


class CachingNet(Net):
    def mix(self, x):
        self.latest = x.detach()
        return x


class Caching(Toy):
    def model(self):
        return CachingNet()


@pytest.mark.parametrize(
    ("workload", "keys"),
    [
        (Scheduled, {"world_size": 3, "dtype": "bf16"}),
        (healthy.NormsAndDropout, {}),
        (healthy.NormsAndDropout, {"strategy": "dp"}),
        (healthy.Sharded, {}),
        (healthy.TablePerRank, {}),
        (healthy.Plateau, {}),
        (healthy.Lazy, {"strategy": "single"}),
        (healthy.Momentum, {"strategy": "single"}),
        (Caching, {"strategy": "single"}),
    ],
)
def test_a_complete_checkpoint_passes_and_does_not_change_the_run(workload, keys, run):
    resumed = run(workload(), resume=2, parity=workload is healthy.NormsAndDropout, **keys)
    assert (resumed.verdict, roots(resumed)) == ("pass", []), str(resumed)
    plain = run(workload(), parity=False, **keys)
    assert resumed.losses == plain.losses
    assert resumed.checks["step"].compared > plain.checks["step"].compared


def test_a_target_is_built_again(run):
    assert run(scenario="dlrm_ddp", resume=1, steps=2).verdict == "pass"


def test_a_lost_scheduler_is_named_before_it_changes_a_step(run):
    class Forgetful(Scheduled):
        def save(self, model, optimizers, schedulers, folder):
            super().save(model, optimizers, [], folder)

        def load(self, model, optimizers, schedulers, folder):
            super().load(model, optimizers, [], folder)

    report = run(Forgetful(), resume=2)
    assert roots(report) == [("error", "step.lost-on-resume", "schedulers[0]")]
    assert "StepLR" in report.findings[0].message
    assert report.findings[0].step == 2


class Counting(Toy):
    def __init__(self, matters):
        self.matters, self.seen = matters, 0

    def loss(self, model, batch):
        self.seen += 1
        return super().loss(model, batch) / (self.seen if self.matters else 1)


def test_a_workloads_counter_is_named_only_if_the_step_depends_on_it(run):
    assert roots(run(Counting(False), resume=2, strategy="single")) == []
    assert roots(run(Counting(True), resume=2, strategy="single")) == [
        ("error", "step.lost-on-resume", "workload.seen")
    ]


def test_a_step_that_only_accumulates_is_compared_too(run):
    class Accumulating(Counting):
        def update(self, optimizers):
            if self.step != 2:
                super().update(optimizers)

    report = run(Accumulating(True), resume=2, strategy="single", parity=False)
    assert roots(report) == [("error", "step.lost-on-resume", "workload.seen")]


def test_a_checkpoint_in_the_middle_of_an_accumulation_loses_its_gradients(run):
    report = run(healthy.Accumulation(), resume=1, steps=2, strategy="single", parity=False)
    assert (report.verdict, report.findings[0].tensor) == ("fail", "table.weight")
    assert "its gradient" in report.findings[0].message


def test_a_statistic_that_training_does_not_read_is_a_warning(run):
    class TallyingNet(Net):
        def mix(self, x):
            self.total = getattr(self, "total", 0) + x.detach().sum()
            return x

    class Tallying(Toy):
        def model(self):
            return TallyingNet()

    assert roots(run(Tallying(), resume=2, strategy="single")) == [("warning", "step.lost-on-resume", "total")]


def test_a_load_that_raises_is_explained(run):
    class Renamed(Toy):
        def load(self, model, optimizers, schedulers, folder):
            super().load(nn.Sequential(model), optimizers, schedulers, folder)

    finding = run(Renamed(), resume=1, strategy="single").findings[0]
    assert (finding.code, finding.step) == ("step.lost-on-resume", 1)
    assert "loading state_dict" in finding.message


def test_a_model_that_is_not_built_afresh_is_not_checked(run):
    class Kept(Toy):
        models = []  # noqa: RUF012

        def model(self):
            self.models[:] = self.models or [Net()]
            return self.models[0]

    report = run(Kept(), resume=1, strategy="single")
    assert "the resume" in [each.what for each in report.checks["step"].skipped]


def test_a_lost_value_that_makes_the_step_not_finite_is_named(run):
    class Normalised(Toy):
        seen = 0.0

        def loss(self, model, batch):
            scale, self.seen = (1.0 if self.step == 0 else self.seen), self.seen + 1
            return super().loss(model, batch) * 0 / scale + super().loss(model, batch)

    report = run(Normalised(), resume=1, steps=2, strategy="single", parity=False)
    assert roots(report) == [("error", "step.lost-on-resume", "workload.seen")]
