"""A quick part of benchmarks/parity.py, and what references cost on a large table."""

import itertools
import resource
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.parity import BAR, measure
from rig.hooks.recorder import is_off
from tests.toys import Net, Toy, TwoOptimizers, roots


@pytest.mark.parametrize(("name", "ranks", "dtype"), [("dlrm", 2, "bf16"), ("gcn", 3, "fp32")])
def test_each_fault_is_caught_at_its_step_and_no_other_step_is_reported(name, ranks, dtype):
    cell = measure(name, ranks, dtype, steps=7, faults=BAR)
    assert (cell.compared, cell.false_alarms, cell.caught) == (7, [], {fault: [True] for fault in BAR})


class Huge(TwoOptimizers):
    ROWS = 10_000_000

    def model(self):
        model = Net()
        model.table = nn.EmbeddingBag.from_pretrained(torch.ones(self.ROWS, 4), freeze=False, mode="sum", sparse=True)
        return model

    def batch(self, step, rank, world_size):
        if not is_off():
            print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        ids, target = super().batch(step, rank, world_size)
        return ids * (self.ROWS // 30), target


def test_references_on_ten_million_rows_hold_one_copy_of_the_state_in_the_whole_job(run):
    def peaks(parity):
        report = run(Huge(), parity=parity, device="cpu", steps=3)
        assert (report.verdict, report.checks["parity"].status == "passed") == ("pass", parity), str(report)
        assert not parity or report.checks["parity"].skipped == []
        logs = sorted(Path(report.run.out).glob("attempt-0/rank-*/output.log"))
        return [int(log.read_text().rpartition("peak ")[2].split()[0]) for log in logs]

    table = Huge.ROWS * 4 * 4
    extra = (sum(peaks(True)) - sum(peaks(False))) / table
    assert extra < 3.5  # the weights and two moments; a dense gradient would be a fourth


def test_a_long_reference_is_not_reported_as_a_stall(run):
    class SlowToReplay(Toy):
        def loss(self, model, batch):
            time.sleep(6 * (is_off() and len(batch[1]) == 24))
            return super().loss(model, batch)

    report = run(SlowToReplay(), timeout=4, steps=1, device="cpu")
    assert (report.verdict, roots(report), report.checks["parity"].skipped) == ("pass", [], [])


DRAWS = itertools.count()  # a reference restores generators and numbers, and not this


class Unrepeatable(Toy):
    """Its gradients vary by 0.03% from run to run, above the usual bound, as those of some GPU kernels do."""

    def __init__(self, scale):
        self.scale = scale

    def loss(self, model, batch):
        output = model(batch[0])
        noise = 1 + 3e-4 * torch.randn(output.shape, generator=torch.Generator().manual_seed(next(DRAWS)))
        output.register_hook(lambda gradient: gradient * noise)
        return nn.functional.mse_loss(output, batch[1])

    def wrap(self, model):
        model.table.weight.register_hook(lambda gradient: gradient * self.scale)
        return super().wrap(model)


def test_the_tolerance_allows_for_the_noise_of_non_deterministic_kernels(run):
    healthy, faulty = (run(Unrepeatable(scale), strategy="single", device="cpu") for scale in (1, 1.01))
    parity = healthy.checks["parity"]
    assert (healthy.verdict, parity.status, parity.skipped) == ("pass", "passed", [])
    assert roots(faulty) == [("error", "parity.replay-differs", "table.weight")]
