"""Faults between backward and the update."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import (
    TensorDataset,
)

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    batches,
    by_hand,
    features,
    sharded,
    wrapped,
)


@script_fault("gradient.dropped", severity="error")
def cleared_before_each_micro_batch(fixed):
    model, optimizer = wrapped()
    for x in batches():
        for number, part in enumerate(x.split(2)):
            if not (fixed and number):
                optimizer.zero_grad(set_to_none=False)
            model(part).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@script_fault("gradient.dropped", remedy="At an epoch's end")
def the_last_micro_batch_fills_no_step(fixed):
    (model, optimizer), loader = wrapped(), sharded(TensorDataset(features(40)))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        optimizer.zero_grad()
        for number, (x,) in enumerate(loader, 1):
            (model(x).square().mean() / (1 if number == 5 else 2)).backward()
            if number % 2 == 0 or (fixed and number == len(loader)):
                optimizer.step()
                optimizer.zero_grad()


@script_fault("gradient.stale", "weight")
def an_update_by_hand_keeps_its_gradients(fixed):
    model, _ = wrapped(lambda: nn.Linear(4, 1), lambda *_, **__: None)
    for x in batches():
        model(x).square().mean().backward()
        by_hand(model.parameters())
        if fixed:
            model.zero_grad()


@script_fault("gradient.not-clipped")
def the_generator_of_parameters_is_used_up(fixed):
    model, optimizer = wrapped()
    parameters = [*model.parameters()] if fixed else model.parameters()
    for x in batches():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()


@script_fault("gradient.unreached", "bias", remedy="If only some steps use it", severity="error", raises=TypeError)
def a_missing_gradient_is_reduced(fixed):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((net := nn.Linear(4, 1)).parameters(), 0.1)
    for number, x in enumerate(batches()):
        optimizer.zero_grad()
        (net(x) if number < 2 else x @ net.weight.T).square().mean().backward()
        for each in net.parameters():
            each.grad = (torch.zeros_like(each) if fixed and each.grad is None else each.grad) / 2
            dist.all_reduce(each.grad)
        optimizer.step()


@script_fault("gradient.still-scaled", remedy="If they are unscaled twice", severity="error", raises=RuntimeError)
def each_micro_batch_is_unscaled(fixed):
    (model, optimizer), scaler = wrapped(), torch.amp.GradScaler("cpu")
    for number, x in enumerate(batches(), 1):
        scaler.scale(model(x).square().mean()).backward()
        if number % 2 == 0 or not fixed:
            scaler.unscale_(optimizer)
        if number % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
