"""`with rig.watch()`."""

import copy
import gc
import os
import signal
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch._dynamo  # it sets an environment variable
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rig
from rig.hooks import updates
from tests.toys import Net, roots


def train(model, steps=4, device="cpu", after=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        ids = (
            torch.arange(12, device=device).view(4, 3)
            + step % 9
            + (9 * dist.get_rank() if dist.is_initialized() else 0)
        )
        model(ids).square().mean().backward()
        optimizer.step()
        after(step)


def test_it_finds_a_model_built_before_and_leaves_no_trace(tmp_path, capfd):
    net, before = Net(), (dict(os.environ), sys.exit, sys.excepthook, torch.autograd.backward)
    with rig.watch(out=tmp_path) as watch:
        train(net)
    assert (watch.report.verdict, watch.report.checks["gradient"].compared) == ("pass", 4 * 3)
    assert capfd.readouterr().err.startswith("PASS")
    assert (dict(os.environ), sys.exit, sys.excepthook, torch.autograd.backward) == before
    with pytest.raises(rig.UsageError, match="holds another run"), rig.watch(out=tmp_path):
        pytest.fail("the block ran")


@pytest.mark.parametrize("set_inside", [False, True])
def test_the_programs_own_handler_and_variables_are_kept(set_inside, tmp_path, monkeypatch):
    caught, before = [], signal.getsignal(signal.SIGUSR2)
    monkeypatch.setenv("OWN", "before")
    signal.signal(signal.SIGUSR2, before if set_inside else lambda *_: caught.append(1))
    try:
        with rig.watch(out=tmp_path):
            if set_inside:
                signal.signal(signal.SIGUSR2, lambda *_: caught.append(1))
            os.environ["OWN"] = "inside"
            signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert (caught, os.environ["OWN"]) == ([1, 1], "inside")


def test_what_a_step_used_is_freed_without_the_collector(tmp_path):
    optimizer = torch.optim.SGD((net := Net()).parameters(), 0.01)

    def step():
        (output := net(torch.tensor([[1, 2]]))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return weakref.ref(output)

    with rig.watch(out=tmp_path):
        gc.disable()
        try:
            alive = [step()() is not None for _ in range(3)]
        finally:
            gc.enable()
    assert alive[1:] == [False, False]  # torch's own first step imports, and leaves a cycle


def test_an_exception_is_explained_and_goes_on_its_way(tmp_path):
    class Scaled(Net):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(4).cuda()

        def mix(self, x):
            return x * self.scale

    with pytest.raises(RuntimeError, match="same device"), rig.watch(out=tmp_path, virtual_gpus=2) as watch:
        train(nn.DataParallel(Scaled().cuda()), device="cuda")
    assert roots(watch.report) == [("error", "placement.unregistered-tensor", "scale")]


@pytest.mark.parametrize("keys", [{"every": 0}, {"timeout": "1"}, {"out": 3}, {"silence": ["nothing"]}])
def test_bad_keywords_are_named(keys):
    with pytest.raises(rig.UsageError, match=next(iter(keys))):
        rig.watch(**keys)


@pytest.mark.distributed(device="cpu")
def test_fail_fast_raises_on_every_rank(rank, tmp_path):
    net = Net()

    def drift(step):
        net.head.bias.data += rank * (step == 2)
        # Both ranks stop at the same step, so that neither is left in a collective when its peer exits.
        while step == 6 and not all((tmp_path / f"attempt-0/rank-{each}/ending.json").exists() for each in (0, 1)):
            time.sleep(0.01)

    with pytest.raises(rig.RunFailed), rig.watch(out=tmp_path, fail_fast=True) as watch:
        train(DistributedDataParallel(net), steps=8, after=drift)
    assert roots(watch.report) == [("error", "step.weights-differ", "head.bias")]


def test_a_timeout_ends_the_program(tmp_path):
    program = "import rig, time\nwith rig.watch(out='out', timeout=1):\n    time.sleep(999)"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "run.stall" in result.stderr) == (1, True)


def test_a_fault_in_a_hook_costs_a_check_and_not_the_training(tmp_path, monkeypatch):
    monkeypatch.setattr(updates, "mismatch", lambda *_: 1 / 0)
    net = Net()
    train(plain := copy.deepcopy(net))
    with rig.watch(out=tmp_path) as watch:
        train(net)
    assert all(map(torch.equal, net.parameters(), plain.parameters()))
    assert (watch.report.verdict, watch.report.checks["step"].status) == ("incomplete", "not_checked")


@pytest.mark.distributed(device="cpu")
def test_a_compiled_model_trains_unharmed(tmp_path):
    def wrap(net):
        return DistributedDataParallel(torch.compile(net, backend="eager", fullgraph=True))

    torch.manual_seed(0)
    net = Net(sparse=False)
    train(plain := wrap(copy.deepcopy(net)))
    with rig.watch(out=tmp_path) as watch:
        train(model := wrap(net))
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert watch.report.verdict == "pass"
    assert "the inside of compiled regions" in [each.what for each in watch.report.checks["gradient"].skipped]
    assert "run.rig-failed" not in [each.code for each in watch.report.findings]
