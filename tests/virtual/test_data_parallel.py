import copy
import sys
import threading

import pytest
import torch
from torch import nn

from rig.virtual import device_of

pytestmark = pytest.mark.usefixtures("gpus")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, batch):
        return self.function(self, batch)


def run(module, batch=None):
    return nn.DataParallel(module.cuda())(torch.ones(4, 2) if batch is None else batch)


def test_torch_s_own_code_runs_and_gives_the_cpu_s_gradients():
    plain = nn.Sequential(nn.Embedding(8, 3, sparse=True), nn.Linear(3, 2))
    parallel, ran = copy.deepcopy(plain), set()

    def record(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith("torch.nn.parallel"):
            ran.add(frame.f_code.co_qualname)

    sys.setprofile(record)
    try:
        run(parallel, torch.arange(7)).square().sum().backward()
    finally:
        sys.setprofile(None)
    plain(torch.arange(7)).square().sum().backward()

    assert ran >= {"scatter", "replicate", "parallel_apply", "gather", "reduce_add", "reduce_add_coalesced"}
    assert ran >= {"Scatter.forward", "Broadcast.forward", "Broadcast.backward", "Gather.forward", "Gather.backward"}
    assert parallel[0].weight.grad.is_sparse
    for ours, theirs in zip(parallel.parameters(), plain.parameters(), strict=True):
        assert device_of(ours.grad) == "cuda:0"
        torch.testing.assert_close(ours.grad.to_dense().cpu(), theirs.grad.to_dense())


def test_replicas_run_in_order_and_one_failing_stops_no_other():
    seen = []

    def fail(self, batch):
        seen.append((batch.device.index, self.weight.device.index, torch.cuda.current_device()))
        raise KeyError

    with pytest.raises(KeyError, match="replica 0 on device 0"):
        run(Calls(fail))
    assert seen == [(index,) * 3 for index in range(4)]


def test_replicas_that_wait_for_each_other_finish(gpus):
    barrier = threading.Barrier(2, timeout=30)
    output = run(Calls(lambda self, batch: batch + barrier.wait()), torch.zeros(2, 1))
    assert output.sum() == 1
    assert "replicas that wait for each other" in gpus


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sparse_gradients_are_summed_in_half_precision(dtype):
    table = nn.Embedding(2, 2, sparse=True, dtype=dtype)
    optimizer = torch.optim.SGD(table.parameters(), 0.1, momentum=0.5)
    for _ in range(2):
        run(table, torch.tensor([0, 1, 1, 1])).sum().backward()
        optimizer.step()
    assert (table.weight.grad.dtype, device_of(table.weight.grad)) == (dtype, "cuda:0")
    assert table.weight.grad.float().to_dense().tolist() == [[2, 2], [6, 6]]


def test_a_module_left_on_the_cpu_is_refused():
    with pytest.raises(RuntimeError, match="found one of them on device: cpu"):
        nn.DataParallel(nn.Linear(2, 2))(torch.ones(4, 2))


def test_replicas_get_autocast_but_not_its_dtype_as_on_real_gpus(gpus):
    with torch.autocast("cuda"):
        assert run(nn.Linear(2, 2)).dtype == torch.float16
    assert "autocast dtype under DataParallel" not in gpus
    with torch.autocast("cuda", torch.bfloat16):
        assert run(nn.Linear(2, 2)).dtype == torch.float16
    assert "autocast dtype under DataParallel" in gpus
    inside = torch.autocast("cuda", torch.bfloat16)(lambda self, batch: batch @ batch.t())
    assert run(Calls(inside)).dtype == torch.bfloat16
