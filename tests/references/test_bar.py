"""A quick part of benchmarks/parity.py, and what references cost on a large table."""

import resource
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.parity import BAR, measure
from rig.hooks.recorder import is_off
from tests.toys import Net, Toy, TwoOptimizers, roots


@pytest.mark.parametrize(("name", "ranks", "dtype"), [("dlrm", 3, "fp32"), ("skipgram", 2, "bf16"), ("gcn", 4, "fp32")])
def test_each_fault_is_caught_at_its_step_and_no_other_step_is_blamed(name, ranks, dtype):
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
    print(f"references add {extra:.2f} tables")
    assert extra < 3.5  # the weights and two moments; a dense gradient would be a fourth


def test_a_long_reference_is_no_stall(run):
    class SlowToReplay(Toy):
        def loss(self, model, batch):
            time.sleep(6 * (is_off() and len(batch[1]) == 24))
            return super().loss(model, batch)

    report = run(SlowToReplay(), timeout=4, steps=1, device="cpu")
    assert (report.verdict, roots(report), report.checks["parity"].skipped) == ("pass", [], [])
