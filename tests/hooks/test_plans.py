"""The hooks do no work for what has not changed, and still see every change."""

import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import rig
from rig import virtual
from rig.hooks.observer import Observer
from rig.store.events import Inspected, Inventory, Phase, Updating

STEADY = 6  # steps, after which the hooks read no more than they always do


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.register_buffer("scale", torch.ones(4))
        self.register_buffer("empty", None)
        self.alias, self.cache, self.later, self.count = self.scale, torch.ones(2), None, 0
        self.settings = SimpleNamespace(sizes=[1, 2], nested={"mask": torch.ones(2)})
        self.history, self.graph = [torch.ones(()) for _ in range(20)], torch.eye(2).to_sparse()
        self.spare = nn.Linear(2, 2)

    def forward(self, ids):
        return self.head(self.table(ids)).square().mean()


def step(model, *optimizers):
    model.zero_grad()
    model(torch.arange(4)).backward()
    for optimizer in optimizers:
        optimizer.step()


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


CHANGES = {
    "a parameter is added": lambda net: net.register_parameter("gain", nn.Parameter(torch.ones(1))),
    "a parameter is removed": lambda net: delattr(net.spare, "bias"),
    "a parameter is put into the store": lambda net: net.spare._parameters.update(bias=nn.Parameter(torch.ones(3))),
    "a parameter is resized": lambda net: setattr(net.spare.bias, "data", torch.ones(3)),
    "a parameter is swapped": lambda net: torch.utils.swap_tensors(net.spare.bias, nn.Parameter(torch.ones(3))),
    "a parameter is frozen": lambda net: net.spare.bias.requires_grad_(False),
    "a parameter is tied": lambda net: setattr(net.head[1], "bias", net.head[0].bias),
    "a module is cast": lambda net: net.spare.double(),
    "a module is moved": lambda net: net.spare.to("meta"),
    "a module is added": lambda net: net.spare.add_module("more", nn.Linear(1, 1)),
    "a module is replaced": lambda net: setattr(net, "table", nn.Embedding(8, 4)),
    "a module is put into a list": lambda net: net.settings.sizes.append(nn.Linear(1, 1)),
    "a module is parametrized": lambda net: nn.utils.parametrizations.weight_norm(net.spare),
    "a table is renormalised": lambda net: setattr(net.table, "max_norm", 9.0),
    "a buffer is filled": lambda net: setattr(net, "empty", torch.ones(1)),
    "a buffer leaves its alias": lambda net: setattr(net, "scale", net.scale.clone()),
    "an attribute is added": lambda net: vars(net.spare).update(new=torch.ones(1)),
    "an attribute is filled": lambda net: setattr(net, "later", [torch.ones(1)]),
    "an attribute is resized": lambda net: net.cache.resize_(3),
    "a nested attribute is cast": lambda net: net.settings.nested.update(mask=torch.ones(2).half()),
    "a nested attribute is renamed": lambda net: setattr(net.settings, "nested", {"other": torch.ones(2)}),
    "a long list gets a moved tensor": lambda net: net.history.append(torch.ones((), device="meta")),
    "a long list gets a trained tensor": lambda net: net.history.append(torch.ones((), requires_grad=True)),
    "a long list gets a sparse tensor": lambda net: net.history.append(torch.ones(2).to_sparse()),
}


def inventories_around(change):
    """Those of the step after the change, and the one that a new walk then gives."""
    events = []
    with (observer := Observer(events.append, in_script=True)).installed():
        optimizer = torch.optim.SGD((net := Net()).parameters(), lr=0.01)
        for _ in range(3):
            step(net, optimizer)
        change(net)
        events.clear()
        net(torch.arange(4))
        seen = of_kind(events, Inventory)
        observer.models.journal(observer.models.model_tensors())
        return seen, of_kind(events, Inventory)


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_forward_pass_sees_that(change):
    seen, in_all = inventories_around(CHANGES[change])
    assert len(seen) == len(in_all) == 1


def test_a_move_between_virtual_gpus_is_seen():
    with virtual.virtual_gpus(2):
        [inventory], _ = inventories_around(lambda net: net.spare.to("cuda:1"))
    assert {each.name for each in inventory.tensors if each.device == "cuda:1"} == {"spare.weight", "spare.bias"}


def test_a_sparse_attribute_is_read_anew_when_a_like_one_replaces_it():
    events = []
    with Observer(events.append, in_script=True).installed():
        optimizer = torch.optim.SGD((net := Net()).parameters(), lr=0.01)
        for factor in (1, 1, 1, 1, 2, 1):
            net.graph = (factor * torch.eye(2)).to_sparse()
            step(net, optimizer)
    first, *others = (event.operands["graph"] for event in of_kind(events, Inspected))
    assert [each == first for each in others] == [True, True, True, False, True]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda net, groups: setattr(net.spare, "bias", nn.Parameter(torch.ones(2))), [("spare.bias", 0, True)]),
        (lambda net, groups: groups[0]["params"].insert(0, groups[1]["params"].pop()), [("spare.weight", 0, False)]),
        (lambda net, groups: groups[1]["params"].__setitem__(0, net.table.weight), [("table.weight", 1, False)]),
        (lambda net, groups: groups[1]["params"].append(torch.ones(1, requires_grad=True)), [("tensor#0", 1, False)]),
    ],
)
def test_the_next_update_sees_a_change_after_the_forward_pass(change, expected):
    events = []
    with Observer(events.append, in_script=True).installed():
        net = Net()
        optimizer = torch.optim.SGD([{"params": [net.spare.bias]}, {"params": [net.spare.weight]}], lr=0.01)
        for _ in range(3):
            step(net, optimizer)
        step(net)
        change(net, optimizer.param_groups)
        optimizer.step()
    *_, before, after = ([(p.name, p.group, p.replaced) for p in e.parameters] for e in of_kind(events, Updating))
    assert [each for each in after if each not in before] == expected


def lines_in(train):
    """The lines of the rig's code that run, by function."""
    lines, package = Counter(), str(Path(rig.__file__).parent)

    def count(frame, *_):
        if not frame.f_code.co_filename.startswith(package):
            return None
        lines[frame.f_code.co_qualname] += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        train()
    finally:
        sys.settrace(earlier)
    return lines


def test_a_steady_step_walks_nothing_and_repeats_its_events():
    events, kinds = [], set()
    with (observer := Observer(events.append, in_script=True)).installed():
        optimizer = torch.optim.Adam((net := Net()).parameters())
        for number in range(STEADY + 3):
            walks, net.count, net.cache = observer.models.walks, net.count + 1, net.cache + 1
            events.clear()
            nn.MSELoss()(torch.ones(1), torch.ones(1))  # a module that is new in each step
            step(net, optimizer)
            if number >= STEADY:
                assert observer.models.walks == walks
                kinds.add(tuple(type(event) for event in events if not isinstance(event, Phase)))
    assert len(kinds) == 1


@pytest.mark.parametrize("keep", [float, torch.Tensor.detach])
def test_a_growing_list_of_losses_adds_no_work_and_no_inventory(keep):
    events, work = [], []
    with Observer(events.append, in_script=True).installed():
        optimizer = torch.optim.SGD((net := Net()).parameters(), lr=0.01)
        net.losses = [keep(torch.ones(())) for _ in range(20)]
        for number in range(STEADY + 2):
            net.losses += [keep(torch.ones(())) for _ in range(500 if number > STEADY else 1)]
            events.clear()
            work.append(lines_in(lambda: step(net, optimizer)).total())
            assert number < 3 or not of_kind(events, Inventory)
    assert work[-1] < work[-2] + 100  # a heartbeat may fall into either step


def test_the_work_for_an_optimizer_does_not_grow_with_their_number():
    def work(layers):
        with Observer(lambda event: None, in_script=True).installed():
            net = Net()
            net.head = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
            optimizers = [torch.optim.SGD([each], lr=0.01) for each in net.head.parameters()]
            net.schedules = [torch.optim.lr_scheduler.StepLR(each, 10) for each in optimizers]
            for _ in range(STEADY):
                step(net, *optimizers)
            return lines_in(lambda: step(net, *optimizers))

    few, more, most = work(6), work(12), work(18)
    assert {name for name in most if most[name] - more[name] > more[name] - few[name] + 50} == set()
