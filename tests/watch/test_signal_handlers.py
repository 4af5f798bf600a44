"""A script's signal handlers and forks do under the hooks what they do without them."""

import os
import signal
import sys
from functools import partial

import psutil
import pytest
import torch

import rig


class Preempted(Exception):
    pass


def with_names(number, frame):
    raise Preempted


def with_star(*_):
    raise Preempted


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4)).backward()
    optimizer.step()


@pytest.mark.parametrize("handler", [with_names, with_star, partial(with_star, "more")])
def test_an_exception_from_a_signal_handler_passes_through_a_hook(handler, tmp_path, monkeypatch):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with rig.watch(out=tmp_path) as watch:
            with monkeypatch.context() as patch:
                patch.setattr("rig.hooks.meter.Meter.read", lambda *_: signal.raise_signal(signal.SIGUSR1))
                with pytest.raises(Preempted):
                    step(model, optimizer)
            step(model, optimizer)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert watch.report.verdict == "pass"


def test_a_forked_child_can_leave_the_block(tmp_path):
    model = torch.nn.Linear(4, 1)
    try:
        with rig.watch(out=tmp_path) as watch:
            step(model, torch.optim.SGD(model.parameters(), 0.1))
            if not (pid := os.fork()):
                sys.exit(7)
            child = psutil.Process(pid)
            try:
                status = child.wait(20)
            except psutil.TimeoutExpired:
                status = child.kill()
    except SystemExit as leaving:
        os._exit(leaving.code)
    assert (status, watch.report.verdict) == (7, "pass")
