"""Faults in how the weights change."""

import torch
import torch.distributed as dist
from torch import nn

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    batches,
    by_hand,
    step,
    train_on_batches,
    wrapped,
)


@script_fault("step.masked-entries-move", "0.weight")
def a_hook_masks_rows_that_decay(fixed):
    model, optimizer = wrapped(optimizer=torch.optim.AdamW)
    weight = model.module[0].weight
    frozen = weight[:2].detach().clone()
    weight.register_hook(lambda gradient: gradient * torch.tensor([[0], [0], [1], [1]]))
    for x in batches():
        step(model, optimizer, x)
        if fixed:
            weight.data[:2] = frozen


@script_fault("step.update-undone", "0.weight")
def the_average_is_copied_the_wrong_way(fixed):
    model, optimizer = wrapped()
    weight = model.module[0].weight
    average = weight.detach().clone()
    for x in batches():
        step(model, optimizer, x)
        average.copy_(weight.data) if fixed else weight.data.copy_(average)


@script_fault("step.never-changed", "1.weight", remedy="In half precision")
def a_norm_in_bfloat16(fixed):
    class Normed(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).to(self[1].weight.dtype)).float() - x

    model, optimizer = wrapped(
        lambda: Normed(nn.Linear(4, 4), nn.LayerNorm(4, dtype=torch.float32 if fixed else torch.bfloat16))
    )
    optimizer.param_groups[0]["lr"] = 1e-4
    for x in batches():
        step(model, optimizer, x)


@script_fault("step.gradients-differ", "0.weight", remedy="If the model was converted")
def converted_and_converted_back(fixed):
    model, optimizer = wrapped()
    for number, x in enumerate(batches()):
        if number == 3:
            (nn.Linear(4, 1) if fixed else model.module).double().float()
        step(model, optimizer, x)


@script_fault("step.weights-differ", "weight")
def an_update_by_hand_on_one_rank_is_larger(fixed):
    model, _ = wrapped(lambda: nn.Linear(4, 1), lambda *_, **__: None)
    for x in batches():
        model.zero_grad()
        model(x).square().mean().backward()
        for _ in range(1 if fixed else 1 + dist.get_rank()):
            by_hand(model.parameters())


@script_fault("step.gradients-differ", "0.weight", remedy="If DDP did not reduce")
def local_steps_are_never_averaged(fixed):
    """With the averaging, it is local SGD."""
    model, optimizer = wrapped()
    for number, x in enumerate(batches(7), 1):
        with model.no_sync():
            step(model, optimizer, x)
        for each in model.parameters() if fixed and number % 3 == 0 else ():
            dist.all_reduce(each.data.div_(2))


@script_fault("step.never-changed", "0.weight")
def the_optimizer_leaves_out_a_parameter(fixed):
    class Descent(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self):
            by_hand(self.param_groups[0]["params"][0 if fixed else 1 :])

    train_on_batches(None, Descent)


@script_fault("step.unsynchronised", "weight", remedy="Without DDP, or for a shard", severity="error")
def the_reduced_bucket_is_not_copied_back(fixed):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((net := nn.Linear(4, 1)).parameters(), 0.1)
    for x in batches():
        optimizer.zero_grad()
        (net(x).square().mean() / 2).backward()
        dist.all_reduce(bucket := torch.cat([net.weight.grad[0], net.bias.grad]))
        if fixed:
            net.weight.grad[0], net.bias.grad[0] = bucket.split(4)
        optimizer.step()


@script_fault("step.not-optimized", "0.weight", says="do not follow")
def a_weight_is_normalised_and_never_updated(fixed):
    model, _ = wrapped(optimizer=lambda *_, **__: None)
    weight, *others = model.parameters()
    optimizer = torch.optim.SGD(others, 0.05)
    for x in batches():
        model.zero_grad()
        step(model, optimizer, x)
        by_hand([weight] * fixed)
        weight.data[0] *= 0.999


@script_fault("step.unsynchronised", "weight", remedy="If gradients are reduced by hand", severity="error", says="copy")
def workers_start_apart_under_an_outer_optimizer(fixed):
    torch.manual_seed(0 if fixed else dist.get_rank())
    inner = torch.optim.SGD((net := nn.Linear(4, 1, bias=False)).parameters(), 0.1)
    outer = torch.optim.SGD([anchor := nn.Parameter(net.weight.detach().clone())], 0.7)
    for number, x in enumerate(batches(7), 1):
        step(net, inner, x)
        if number % 3 == 0:
            anchor.grad = (anchor - net.weight).detach() / 2
            dist.all_reduce(anchor.grad)
            outer.step()
            outer.zero_grad()
            net.weight.data.copy_(anchor)
