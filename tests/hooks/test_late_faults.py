"""Faults that begin after healthy steps and last, beside healthy training that changes in the same step."""

import itertools
from unittest.mock import patch

import pytest
import torch
from torch import nn

from rig.hooks import readings
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.meter import Meter
from rig.hooks.observer import Observer
from rig.store import events as e
from tests.checks.stored import ending, judged

LATE, STEPS = 70, 90


def train(path, idiom, late=LATE):
    events = [e.Started(torch="", device=None, emulated=False)]
    observer = Observer(events.append, in_script=True)
    with observer.installed(), torch.random.fork_rng():
        net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        weight, rest = net[0].weight, list(net.parameters())[1:]
        own, optimizer = torch.optim.SGD([weight], 0.01), torch.optim.SGD(rest, 0.01)
        for step, batch in enumerate(torch.randn(STEPS, 8, 4)):
            now = idiom if step >= late else None
            if now == "reseeded":
                torch.manual_seed(7)
            weight.requires_grad_(now != "frozen")
            net.zero_grad()
            net(batch).square().mean().backward()
            earlier = weight.detach().clone()
            if now == "cleared":
                weight.grad = None
            if now in ("zeroed", "zeroed and put back"):
                gradient = weight.grad.clone()
                own.zero_grad(set_to_none=False)
                weight.grad.data += gradient * (now != "zeroed")
            if now != "left out" and (idiom != "stepped rarely" or step % 35 == 34):
                own.step()
            optimizer.step()
            if now == "undone" or (now == "undone a few times" and step < LATE + 5):
                weight.data.copy_(earlier)
        observer.journal_final()
        observer.journal_finish()
    return judged(path, [events], [ending()])


@pytest.mark.parametrize(
    ("idiom", "code", "step"),
    [
        ("undone", "step.update-undone", LATE),
        ("cleared", "gradient.discarded", LATE),
        ("zeroed", "gradient.discarded", LATE),
        ("left out", "step.not-optimized", LATE),
        ("reseeded", "data.repeated-noise", LATE + 1),
    ],
)
def test_a_lasting_fault_is_named_at_its_first_step(idiom, code, step, tmp_path):
    found = train(tmp_path, idiom).findings
    assert [(each.code, each.step, each.severity) for each in found] == [(code, step, "warning")]


@pytest.mark.parametrize("idiom", ["frozen", "stepped rarely", "undone a few times", "zeroed and put back"])
def test_what_may_well_be_meant_is_no_finding(idiom, tmp_path):
    report = train(tmp_path, idiom)
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize("by_hand", [False, True])
def test_each_update_counts_the_parameters_that_have_begun_to_train(by_hand):
    observer = Observer((events := []).append, in_script=True)
    with observer.installed():
        for _ in range(2):
            net = nn.Linear(2, 1)
            optimizer = None if by_hand else torch.optim.SGD(net.parameters(), 0.1)
            for _ in range(2):
                net.zero_grad()
                net(torch.ones(2)).sum().backward()
                for each in net.parameters() if by_hand else ():
                    each.data -= 0.1 * each.grad
                by_hand or optimizer.step()
        observer.journal_final()
        observer.journal_finish()
    counts = [each.first_updates for each in events if isinstance(each, e.Updating)]
    assert (counts[0], counts[-2:]) == (2, [4, 4])


def test_a_few_undone_updates_are_listed_as_not_checked(tmp_path):
    skipped = train(tmp_path, "undone a few times").checks["step"].skipped
    assert "changes of 0.weight between updates" in [each.what for each in skipped]


def test_gradients_that_are_always_zeroed_before_the_update_were_discarded(tmp_path):
    assert [each.code for each in train(tmp_path, "zeroed", late=0).findings] == ["gradient.discarded"]


def train_table(path, between, since, meter, light, sparse, look_up=torch.Tensor.random_):
    """The next update reads other rows of this table. Each step overwrites the ids of the last."""
    events = [e.Started(torch="", device=None, emulated=False)]
    observer, ids = Observer(events.append, meter(), in_script=True, light=light), torch.zeros(64, dtype=torch.int64)
    observer.recorder.runs_ahead = True
    with observer.installed(), torch.random.fork_rng(), patch.object(readings, "SWEEP_BYTES", 4096):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(1024, 4, sparse=sparse), nn.Linear(4, 1))
        weight, optimizer = net[0].weight, torch.optim.SGD(net.parameters(), 0.01)
        for step in range(52):
            optimizer.zero_grad()
            (net(look_up(ids, len(weight))) - 1).square().mean().backward()
            earlier = weight.detach().clone()
            optimizer.step()
            if step >= since:
                between(weight.data, earlier)
        observer.journal_final()
        observer.journal_finish()
    told = [p.since_last for each in events if isinstance(each, e.Updating) for p in each.parameters if p.since_last]
    return judged(path, [events], [ending()]), told


@pytest.mark.parametrize(
    "how", [(Meter, False, True), (Meter, True, True), (Meter, True, False), (DeviceMeter, False, True)], ids=str
)
def test_an_undone_update_is_found_where_only_some_rows_are_read(how, tmp_path):
    def outcome(between, since):
        report, told = train_table(tmp_path / str(len(list(tmp_path.iterdir()))), between, since, *how)
        listed = any("between updates" in each.what for each in report.checks["step"].skipped)
        return [(each.code, each.step, each.severity) for each in report.findings], listed, len(told)

    assert outcome(torch.Tensor.copy_, 0)[:2] == ([("step.update-undone", 0, "error")], False)
    first = 32 if how[1] else 30  # a share that was set back is only a reason to read all rows
    assert outcome(torch.Tensor.copy_, 25)[:2] == ([("step.update-undone", first, "warning")], False)
    assert outcome(lambda weight, earlier: weight.mul_(0.99), 25) == ([], True, 2)
    assert outcome(None, 99) == ([], False, 1)


@pytest.mark.parametrize("parity", [0, 1])
def test_a_share_may_lack_the_only_row_that_is_not_set_back(parity, tmp_path):
    """As in textual inversion. Every other batch has the new token."""
    steps = itertools.count(parity)

    def look_up(ids, rows):
        ids.random_(1, rows)[0] *= next(steps) % 2
        return ids

    def restore(weight, earlier):
        weight[1:] = earlier[1:]

    report, told = train_table(tmp_path, restore, 0, Meter, True, False, look_up)
    assert (report.findings, "written" in told) == ([], True)
