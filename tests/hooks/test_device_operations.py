"""What the hooks add to a step of 100 tensors on a GPU."""

import pytest
import torch

from benchmarks import device_operations
from benchmarks.device_operations import CASES, LAUNCH, WARM_UP, added
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.readings import setting
from rig.sparse.reads import Read

MOST = 130


@pytest.mark.distributed(device="cpu")
def test_at_most_130_operations_under_ddp_and_fsdp2():
    for name, light in (("DDP", False), ("DDP", True), ("FSDP2", False)):
        counts = added(CASES[name][1], light, warm_up=WARM_UP if light else 5)
        assert 0 < counts[LAUNCH] <= counts.total() <= MOST, (name, light, counts)


def test_a_table_adds_only_the_range_of_its_lookup():
    few, more = (added(lambda n=n: device_operations.tables(lambda net: net, n, tensors=6), warm_up=5) for n in (2, 4))
    assert more - few == {"aminmax": 2, "copy_": 2}


def test_the_step_counts_of_a_fused_optimizer_are_read_together():
    meter, counts, texts = DeviceMeter(), [torch.full((1,), float(number)) for number in range(100)], []

    def reads():
        texts.extend(setting(each, meter) for each in counts)
        yield Read("finite", [])

    with device_operations.Counting() as counting:
        meter.measure(reads())
    meter.fetch()
    assert (counting.counts.total(), meter.resolve(texts)) == (2, [str(number) for number in range(100)])
