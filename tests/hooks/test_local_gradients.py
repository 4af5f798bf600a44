"""A local gradient must be sketched before DDP replaces it. Otherwise every reduction would seem to be the mean."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rig.hooks.meter import Meter
from rig.hooks.observer import Observer
from rig.store.events import Reduced, Unchecked


class Layers(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.table, self.checkpointed = nn.Embedding(8, 4, sparse=checkpointed == "table"), checkpointed
        self.middle, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, ids):
        values = torch.ones((), requires_grad=True)
        for name, layer in {
            "table": lambda one: self.table(ids) * one,
            "middle": self.middle,
            "head": self.head,
        }.items():
            values = checkpoint(layer, values, use_reentrant=True) if name == self.checkpointed else layer(values)
        return values.square().sum()


@pytest.mark.distributed(device="cpu")
def test_each_is_the_ranks_own(rank):
    cases = [(each, {}) for each in (None, "table", "middle", "head")]
    cases += [(None, {each: True}) for each in ("gradient_as_bucket_view", "static_graph", "find_unused_parameters")]
    for checkpointed, options in cases:
        torch.manual_seed(0)
        events, ids, net = [], torch.tensor([rank, 5]), Layers(checkpointed)
        (alone := copy.deepcopy(net))(ids).backward()
        wanted = {name: Meter().sketch(each.grad) for name, each in alone.named_parameters()}
        with Observer(events.append, in_script=True).installed():
            model = nn.parallel.DistributedDataParallel(net, **options)
            for _ in range(2):
                model.zero_grad()
                model(ids).backward()
        found = [{g.name: g.local for g in each.gradients} for each in events if isinstance(each, Reduced)]
        assert found == [wanted] * 2, (checkpointed, options)
    one_that_changes_after_ddp_has_copied_it_is_not_checked(ids)


def one_that_changes_after_ddp_has_copied_it_is_not_checked(ids):
    def halve_the_heads(_):
        net.head.weight.grad /= 2

    events, net = [], Layers(None)
    net.table.weight.register_hook(halve_the_heads)
    with Observer(events.append, in_script=True).installed():
        model = nn.parallel.DistributedDataParallel(net)
        model(ids).backward()
    [reduced] = [each for each in events if isinstance(each, Reduced)]
    assert {each.name for each in reduced.gradients} == dict(net.named_parameters()).keys() - {"head.weight"}
    assert [each.what for each in events if isinstance(each, Unchecked)] == ["head.weight"]
