"""Faults of random streams."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    Denoiser,
    batches,
    seeded,
    step,
    wrapped,
)


@script_fault("data.same-noise")
def one_seed_for_all_ranks(fixed):
    model, optimizer = wrapped(lambda: Denoiser(4, 4))
    torch.manual_seed(dist.get_rank() * fixed)
    for x in batches():
        step(model, optimizer, x, torch.randn_like(x))


@script_fault("data.repeated-noise")
def the_evaluation_sets_the_seed(fixed):
    model, optimizer = wrapped(lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1)))
    for x in batches():
        step(model, optimizer, x)
        with torch.random.fork_rng() if fixed else nullcontext():
            torch.manual_seed(7)


@script_fault("data.same-noise", remedy="After a resume")
def all_ranks_restore_one_random_state(fixed):
    model, optimizer = wrapped(lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1)))
    torch.manual_seed(dist.get_rank())
    for number, x in enumerate(batches()):
        if number == 3:
            torch.set_rng_state(seeded(9 + dist.get_rank() * fixed).get_state())
        step(model, optimizer, x)


@script_fault("data.repeated-noise")
def each_epoch_begins_from_one_seed(fixed):
    model, optimizer = wrapped()
    for number, x in enumerate(batches()):
        if not number or (number == 3 and not fixed):
            torch.manual_seed(dist.get_rank())
        step(model, optimizer, x + torch.randn_like(x))


def evaluate_with(function, repeats=1):
    """Trains and evaluates a model that has `function(module, x)` as its first layer."""
    layer = type("Layer", (nn.Module,), {"forward": function})
    model, optimizer = wrapped(lambda: nn.Sequential(layer(), nn.Linear(4, 1)))
    torch.manual_seed(dist.get_rank())
    for x in batches():
        step(model.train(), optimizer, x)
        with torch.no_grad():
            for _ in range(repeats):
                model.eval()(x)


def drop_by_hand(_, x):
    return x * (torch.rand_like(x) < 0.8) / 0.8


@script_fault("step.dropout-in-eval", says="no `training`")
def dropout_is_not_told_the_mode(fixed):
    evaluate_with(lambda self, x: nn.functional.dropout(x, 0.2, **{"training": self.training} if fixed else {}))


@script_fault("step.dropout-in-eval", remedy="In a module of your own", says="0 drops")
def dropout_by_hand_ignores_the_mode(fixed):
    evaluate_with(lambda self, x: x if fixed and not self.training else drop_by_hand(self, x))
