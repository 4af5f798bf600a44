"""Tables too large to read whole at every step."""

import pytest
import torch

from rig.hooks.readings import SWEEP_BYTES
from tests.toys import Net, TwoOptimizers, my_rank, roots

ROWS = 5 * SWEEP_BYTES // 16  # five windows


class Flipped(TwoOptimizers):
    def __init__(self, row, at, state=None):
        self.row, self.at, self.state = row, at, state

    def model(self):
        return Net(rows=ROWS)

    def update(self, optimizers):
        super().update(optimizers)
        if self.step == self.at and my_rank() == 1:
            weight = self.net.table.weight
            tensor = optimizers[0].state[weight][self.state] if self.state else weight.data
            tensor.view(torch.int32)[self.row, 2] ^= 1


@pytest.mark.parametrize(
    ("workload", "steps", "code", "step"),
    [
        (Flipped(row=7, at=1), 9, "step.weights-differ", 2),  # in use
        (Flipped(row=ROWS - 1, at=0), 9, "step.weights-differ", 4),  # by the sweep
        (Flipped(row=ROWS // 2, at=2), 3, "step.weights-differ", 2),  # at the end
        (Flipped(row=ROWS - 1, at=0, state="exp_avg"), 2, "step.state-differs", 1),
    ],
)
def test_one_flipped_bit_is_found(workload, steps, code, step, run):
    report = run(workload, steps=steps)
    assert roots(report) == [("error", code, "table.weight")]
    assert (report.findings[0].step, report.findings[0].ranks) == (step, [1])


def test_the_report_says_how_often_each_row_is_read(run):
    report = run(Flipped(row=0, at=None))
    assert report.verdict == "pass"
    assert "once in 5 updates, and all at the end" in report.checks["step"].skipped[0].reason
