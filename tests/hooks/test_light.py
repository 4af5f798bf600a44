"""What light mode reads, and that faults which begin after its first updates are still found."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rig.hooks.device_meter import DeviceMeter
from rig.hooks.light import FIRST_UPDATES
from rig.hooks.meter import Meter
from rig.hooks.observer import Observer
from rig.hooks.readings import SWEEP_BYTES, Rows
from rig.sparse.scan import share_of
from rig.store import events as e
from tests.checks.stored import ending, judged
from tests.toys import Net, Toy, my_rank, roots

ROWS, LATE = 1024, FIRST_UPDATES + 2
NAME = "table.weight"


def row_of(share):
    return share_of(torch.arange(ROWS)).tolist().index(share % 16)


@pytest.fixture(params=[Meter, DeviceMeter])
def train(request, tmp_path):
    """Trains in this process. `each_step(step, net, optimizer)` replaces the usual step when it returns True."""

    def train(each_step, steps=LATE + 2, sparse=False):
        events = [e.Started(torch="", device=None, emulated=False)]
        observer = Observer(events.append, request.param(), in_script=True, light=True)
        with observer.installed():
            optimizer = torch.optim.SGD((net := Net(ROWS, sparse=sparse)).parameters(), 1e-3)
            for step in range(steps):
                if not each_step(step, net, optimizer):
                    backward(step, net, optimizer)
                    optimizer.step()
            observer.journal_final()
            observer.journal_finish()
        report = judged(tmp_path / str(len(list(tmp_path.iterdir()))), [events], [ending()])
        updates = [each.parameters for each in events if isinstance(each, e.Updating)]
        return [(each.code, each.step) for each in report.findings if each.tensor == NAME], updates, events

    return train


def backward(step, net, optimizer, ids=None):
    optimizer.zero_grad()
    (net(torch.arange(64 + step)[None] if ids is None else torch.tensor([ids])) - 1).square().sum().backward()


def test_large_tensors_are_read_by_shares_except_at_first_and_after_a_restore(train):
    def restore(step, net, optimizer):
        if step in (LATE, LATE + 1):
            net.load_state_dict(net.state_dict())

    found, updates, _ = train(restore, LATE + 3)
    assert found == []
    assert [table.share for table, *_ in updates] == [None] * FIRST_UPDATES + [0, 1, None, 3, 4]
    assert {each.share for _, *head in updates for each in head} == {None}


def test_the_windows_of_a_large_table_are_a_sixteenth_as_high_and_still_cover_it():
    table = torch.empty(3 * SWEEP_BYTES // 256 + 5, 64, device="meta")
    windows = [Rows.of(table, None, turn, turn % 16) for turn in range(100, 149)]
    assert {each.period for each in windows} == {49}
    assert sorted(row for each in windows for row in range(len(table))[each.window]) == list(range(len(table)))


def test_a_row_that_is_not_finite_is_found_at_its_turn_or_at_the_end(train):
    def spoil(row):
        return lambda step, net, _: step == LATE - 1 and net.table.weight.data[ROWS // 2 + row].fill_(torch.nan) is None

    later = share_of(torch.arange(ROWS // 2, ROWS)).tolist()
    assert train(spoil(later.index(LATE % 16)))[0] == [("step.non-finite", LATE)]
    assert train(spoil(later.index(9)))[0] == [("step.non-finite", LATE + 1)]


def test_a_row_that_changes_without_a_gradient_is_found_in_its_share(train):
    def stray(step, net, optimizer):
        row = ROWS // 2 + share_of(torch.arange(ROWS // 2, ROWS)).tolist().index(LATE % 16)
        if step == LATE:
            optimizer.register_step_post_hook(lambda *_: net.table.weight.data[row].add_(1) is None or None)

    assert train(stray, sparse=True)[0] == [("step.untouched-rows", LATE)]


def test_a_gradient_that_is_applied_again_is_found_though_the_share_has_moved(train):
    def again(step, net, optimizer):
        return step == LATE and optimizer.step() is None

    assert train(again)[0] == [("step.updated-twice", LATE - 1)]


def test_gradients_that_the_script_assigns_are_no_repeats_though_their_shares_are_equal(train):
    def assign(step, net, optimizer):
        loss = (net(torch.tensor([[row_of(9)]])) - step).square().sum() + net.table.weight.sum()
        for parameter, gradient in zip(net.parameters(), torch.autograd.grad(loss, [*net.parameters()]), strict=True):
            parameter.grad = gradient
        return optimizer.step() is None

    assert train(assign)[0] == []


def test_a_gradient_is_always_zero_only_if_it_is_outside_the_share_too(train):
    def lookup(when):
        def each_step(step, net, optimizer):
            backward(step, net, optimizer, [row_of(9)])
            net.table.weight.grad *= step == when
            return optimizer.step() is None

        return each_step

    assert train(lookup(None))[0] == [("gradient.all-zero", None)]
    assert train(lookup(LATE))[0] == []


@pytest.mark.parametrize("written", [False, True])
def test_the_final_weights_are_read_whole_and_a_later_write_is_noticed(train, written):
    def last(step, net, optimizer):
        backward(step, net, optimizer)
        optimizer.step()
        net.table.weight.data.mul_(1 + (written and step == LATE + 1))
        wanted[:] = [Meter().fingerprint(net.table.weight)]
        return True

    wanted = []
    *_, events = train(last)
    final = next(each for each in events if isinstance(each, e.Final)).parameters[0]
    assert [final.weights, final.rewritten] == ([None, *wanted] if written else [*wanted, None])


class Wide(Toy):
    """From a late step on, rank 1 has a fault."""

    def __init__(self, fault=None, sparse=True):
        self.fault, self.sparse = fault, sparse

    def model(self):
        net = Net(ROWS, sparse=self.sparse)
        net.head = nn.Sequential(nn.Linear(4, ROWS), nn.Linear(ROWS, 1))
        return net

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=1e-4)

    def after_backward(self):
        if not self.sparse:
            nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        if self.fault == "bit" and (self.step, my_rank()) == (LATE, 1):
            self.net.head[0].weight.data.view(torch.int32)[row_of(LATE + 3), 0] ^= 1
        if self.fault == "restore" and (self.step, my_rank()) == (LATE, 1):
            self.net.load_state_dict(self.net.state_dict())

    def train_step(self, model, optimizers, batch):
        if self.fault == "sum" and self.step == 0:
            model.register_comm_hook(None, lambda _, bucket: self.reduce(bucket.buffer()))
        return super().train_step(model, optimizers, batch)

    def reduce(self, values):
        mean = values if self.step == LATE else values / 2
        return dist.all_reduce(mean, async_op=True).get_future().then(lambda done: done.value()[0])


@pytest.mark.parametrize(
    ("workload", "strategy", "wanted"),
    [
        (Wide("restore"), "ddp", []),
        (Wide(sparse=False), "fsdp", []),
        (Wide("bit"), "ddp", [("step.weights-differ", LATE + 3)]),
        (Wide("sum", sparse=False), "ddp", [("reduction.not-the-mean", LATE)]),
    ],
    ids=["one rank restores", "FSDP", "one bit", "one sum"],
)
def test_two_ranks(workload, strategy, wanted, run):
    report = run(workload, strategy=strategy, steps=LATE + 4, light=True, parity=False, device="cpu")
    found = [each for each in report.findings if each.tensor == "head.0.weight"]
    assert [(each.code, each.step) for each in found] == wanted, str(report)
    assert wanted or not roots(report), str(report)
    assert "15 of every 16 rows" in report.checks["reduction"].skipped[0].what
