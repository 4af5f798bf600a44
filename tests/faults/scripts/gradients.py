"""Faults between backward and the update."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.utils.data import (
    TensorDataset,
)

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    batches,
    by_hand,
    features,
    gathered,
    sharded,
    train_on_batches,
    train_stages,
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


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(_, x, term):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient, gradient.new_ones(())


@script_fault("gradient.unattached", "weight", says="Attach.apply")
def the_result_that_carries_a_term_is_not_used(fixed):
    class Gate(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            attached = Attach.apply(scores, scores.square().mean())
            return attached if fixed else scores

    train_on_batches(lambda: Gate(4, 2))


@script_fault("gradient.unattached", "gate.weight", remedy="After a collective", says="all_gather")
def gates_are_gathered_without_their_gradient(fixed):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.expert = nn.Linear(4, 8), nn.Linear(4, 8)

        def forward(self, x):
            gates = (scores := self.gate(x)).sigmoid()
            every = torch.cat(differentiable.all_gather(gates)) if fixed else gathered(gates)
            return (every * self.expert(gathered(x))).mean() + scores.square().mean()

    train_on_batches(Gated)


@script_fault("step.shards-scaled-unequally", remedy="With stages that unscale", says="0.003906 on rank 1")
def one_stage_lowers_its_loss_scale(fixed):
    train_stages(lambda stage, number: 128 if number > 2 and (fixed or not stage) else 256)


@script_fault("gradient.dropped", "weight", remedy="If it is made sparse", says="1 of the 2 rows")
def rows_are_renumbered_before_the_gradient_is_made_sparse(fixed):
    def prune():
        old, table.weight = table.weight, nn.Parameter(table.weight.detach()[1:])
        table.weight.grad, optimizer.param_groups[0]["params"] = old.grad.to_dense()[1:], [table.weight]

    torch.manual_seed(0)
    optimizer = torch.optim.SGD((table := nn.Embedding(12, 4)).parameters(), 0.1)
    for number in range(7):
        optimizer.zero_grad()
        ids = torch.tensor([number, number + 1])
        table(ids.repeat(1 + dist.get_rank())).square().mean().backward()
        dist.all_reduce(table.weight.grad.div_(2))
        if number == 5 and not fixed:
            prune()
        table.weight.grad = torch.sparse_coo_tensor(ids[None], table.weight.grad[ids], table.weight.shape)
        optimizer.step()
        if number == 5 and fixed:
            prune()
