"""A restored snapshot behaves like the original, and shares no state with it."""

import torch

from rig.replay.snapshot import Snapshot
from rig.replay.wrapper_stubs import unwrapped

SCALE = [2]


def copied(value):
    snapshot = Snapshot(value)
    snapshot.copy_tensors(())
    return snapshot.restore(unwrapped)


def test_a_function_gets_its_own_closure_and_shares_its_globals():
    total = torch.zeros(())

    def add(amount=1):
        return total.add_(amount * SCALE[0])

    copy = copied(add)
    assert (copy().item(), total.item(), copy.__globals__ is globals()) == (2, 0, True)


def test_tensors_that_share_memory_share_it_in_the_copy():
    weight = torch.zeros(3)
    first, second = copied([weight, weight.data])
    first.add_(1)
    assert (second.tolist(), weight.tolist()) == ([1, 1, 1], [0, 0, 0])


def test_a_view_of_another_dtype_keeps_its_dtype():
    weight = torch.ones(3)
    assert [each.dtype for each in copied([weight, weight.view(torch.int32)])] == [torch.float32, torch.int32]


def test_a_copy_does_not_write_to_the_originals_log(tmp_path):
    with (tmp_path / "log").open("w") as log, copied(log) as copy:
        copy.write("from the copy")
    assert (tmp_path / "log").read_text() == ""
