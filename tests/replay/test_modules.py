"""The table of modules and the first wrong module, for a Workload."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rig.replay.module_errors import _common_factor
from rig.store.measurements import Difference
from tests.faults.parity import CentredNet
from tests.toys import Net, Toy


class Masked(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(4, device=x.device) == 0, -torch.inf)


class MaskedNet(Net):
    def __init__(self):
        super().__init__()
        self.dropout, self.mask = nn.Dropout(0.3), Masked()

    def mix(self, x):
        return self.mask(self.dropout(x)).softmax(1)


def wrong_parts(row):
    parts = {"output": row.output, "gradient": row.output_gradient, "parameters": row.parameter_gradients}
    return [name for name, each in parts.items() if each and each.error > each.threshold]


def test_a_passing_run_has_the_table_also_with_dropout_and_infinite_outputs(run):
    class Healthy(Toy):
        def model(self):
            return MaskedNet()

    report = run(Healthy(), steps=2)
    assert report.verdict == "pass"
    assert [row.name for row in report.modules] == ["table", "dropout", "mask", "head", ""]
    assert not any(row.first_wrong or wrong_parts(row) for row in report.modules)
    table = report.modules[0]
    assert None not in (table.output, table.output_gradient, table.parameter_gradients)


def test_the_table_is_of_the_first_step_that_differs(run):
    class Late(Toy):
        def model(self):
            return CentredNet(by_batch=False)

        def loss(self, model, batch):
            self.net.centre.dim = int(self.step != 1)
            return super().loss(model, batch)

    report = run(Late(), steps=3, dtype="bf16", autocast=True)
    assert [row.name for row in report.modules if row.first_wrong] == ["centre"]
    assert [row.name for row in report.modules if "output" in wrong_parts(row)] == ["centre", "head", ""]


def test_a_step_that_communicates_is_located_by_its_parameters(run):
    class Communicates(Toy):
        def loss(self, model, batch):
            dist.all_reduce(torch.ones(1))
            return super().loss(model, batch).sqrt()

    report = run(Communicates(), steps=1)
    assert "The first wrong module is head, going backward by the gradients of parameters." in str(report.findings)
    assert [(row.name, wrong_parts(row)) for row in report.modules if row.first_wrong] == [("head", ["parameters"])]


@pytest.mark.parametrize(
    ("fits", "factor"),
    [
        ([(2.0, 1.0), (2.0, 1.0)], 2.0),
        ([(2.0, 1.0), (3.0, 2.0)], None),
        ([(2.0, 1.0), (None, 1.0)], None),
        ([(2.0, 1.01)], None),  # the scale leaves 14% of the reference unexplained
    ],
)
def test_a_factor_must_explain_every_wrong_gradient(fits, factor):
    assert _common_factor([Difference(tensor="w", scale=s, error=e, threshold=1e-4) for s, e in fits]) == factor
