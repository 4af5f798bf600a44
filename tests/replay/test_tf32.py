"""cuDNN may round float32 operands to TF32, and picks its kernel by the batch's size."""

import pytest
import torch
import torch.distributed as dist

from rig.replay.replay import SMALL, _full_precision
from tests.faults.parity import MeanOverOwnLabels
from tests.toys import Net, Toy, roots


class Convolving(Net):
    def mix(self, x):
        if len(x) < 16 or x.dtype != torch.float32 or torch.backends.cudnn.conv.fp32_precision != "tf32":
            return x
        return x + ((x.detach().view(torch.int32) & -(1 << 13)).view(torch.float32) - x.detach())


class Communicating(Convolving):
    """As SyncBatchNorm does, which rules out shard replay."""

    def mix(self, x):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        return super().mix(x)


@pytest.mark.parametrize("net", [lambda: Convolving(SMALL // 16 + 1), Communicating], ids=["large", "communicating"])
@pytest.mark.parametrize(("base", "found"), [(Toy, []), (MeanOverOwnLabels, ["parity.global-batch-differs"])])
def test_tf32_rounding_is_not_reported_and_hides_no_fault(run, net, base, found):
    class Rounded(base):
        def model(self):
            return net()

    report = run(Rounded(), steps=2, device="cpu")
    assert [code for _, code, _ in roots(report)] == found, str(report)
    assert "global batch" not in [each.what for each in report.checks["parity"].skipped]


def test_the_runs_own_precision_is_restored():
    with _full_precision():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32) == ("tf32", True)
