"""Reads are measured in batches."""

import weakref

import pytest
import torch

from rig.hooks.device_meter import DeviceMeter
from rig.hooks.meter import Meter, Read
from rig.store.events import AfterUpdate

pytestmark = pytest.mark.parametrize("meter", [Meter, DeviceMeter])


def fetched(meter, value):
    meter.fetch()
    return meter.resolve(value)


def test_a_batch_of_mixed_dtypes_gives_the_readings_of_single_reads(meter):
    meter, values = meter(), torch.arange(-6.0, 6.0).view(4, 3)
    tensors = [values, values.double() * 2, values.bfloat16() * 3, values[:0], values / 0]
    reads = [Read(kind, [each]) for each in tensors for kind in ("fingerprint", "peak", "finite", "sketch")]
    batch = fetched(meter, meter.measure(reads))
    assert batch == [fetched(meter, meter.measure([read]))[0] for read in reads]
    assert (batch[1::4], batch[2::4]) == ([6, 12, 18, 0, None], [True, True, True, True, False])


def test_fill_stores_each_reading_and_keeps_no_temporary_tensor(meter):
    meter, record, alive = meter(), AfterUpdate(name="w", weights="", state={"sum": "#"}), []

    def temporary(value):
        assert sum(each() is not None for each in alive) <= 1  # the read in progress
        tensor = torch.full((2**20 + 1,), value)
        alive.append(weakref.ref(tensor.untyped_storage()))
        return [tensor]

    def reads():
        yield Read("fingerprint", temporary(1.0), record, "weights")
        yield Read("finite", temporary(torch.nan), record, "finite")
        yield Read("fingerprint", temporary(1.0), record.state, "sum")

    pending = meter.fill(record, reads())
    assert [each() for each in alive] == [None] * 3
    assert fetched(meter, pending) is record
    assert (len(record.weights), record.finite, record.state) == (16, False, {"sum": f"#{record.weights}"})
