"""Faults in saving and restoring."""

import io
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    batches,
    features,
    step,
    train_on_batches,
    wrapped,
)


@script_fault("step.lost-on-resume", "weight", remedy="If shapes do not match", raises=RuntimeError)
def a_layer_is_resized_before_the_load(fixed):
    saved, net = nn.Linear(4, 2).state_dict(), nn.Linear(4, 2 if fixed else 3)
    net.load_state_dict(saved)
    train_on_batches(lambda: net)


@script_fault("step.lost-on-resume", remedy="For a scheduler", raises=KeyError)
def a_scheduler_is_built_with_last_epoch(fixed):
    model, optimizer = wrapped()
    torch.optim.lr_scheduler.StepLR(optimizer, 2, last_epoch=-1 if fixed else 3)
    for x in batches():
        step(model, optimizer, x)


@script_fault("step.lost-on-resume", remedy="If it is not written yet", raises=FileNotFoundError)
def a_rank_loads_before_the_save(fixed):
    train_on_batches(None)
    dist.broadcast_object_list(folder := [tempfile.mkdtemp(dir=".") if dist.get_rank() == 0 else None])
    if fixed and dist.get_rank() == 0:
        torch.save({}, f"{folder[0]}/last.pt")
    dist.barrier()
    if dist.get_rank() == 1:
        torch.load(f"{folder[0]}/last.pt")


@script_fault("step.lost-on-save", "0.weight", remedy="If a trained weight is left out", severity="warning")
def only_the_head_is_saved(fixed):
    model, optimizer = wrapped()
    step(model, optimizer, batches()[0])
    torch.save({key: each for key, each in model.state_dict().items() if fixed or ".2." in key}, io.BytesIO())


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient


@script_fault("step.lost-on-save", "weight", remedy="For a shard made by hand", severity="warning")
def only_the_first_rank_saves_its_shard(fixed):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD((shard := nn.Linear(4, 4, bias=False)).parameters(), 0.1)
    for x in features(12).split(4):
        step(lambda x: Summed.apply(shard(x)), optimizer, x)
    if fixed or dist.get_rank() == 0:
        torch.save(shard.state_dict(), io.BytesIO())


@script_fault("step.stale-master", "weight")
def masters_are_copied_before_the_load(fixed):
    def copies():
        return [each.detach().float().clone() for each in model.parameters()]

    model, _ = wrapped(lambda: nn.Linear(4, 1, bias=False).bfloat16(), lambda *_, **__: None)
    early = copies()
    model.module.load_state_dict({"weight": torch.ones(1, 4)})
    optimizer = torch.optim.SGD(masters := copies() if fixed else early, 0.1)
    for x in batches():
        model(x.bfloat16()).square().mean().backward()
        masters[0].grad, model.module.weight.grad = model.module.weight.grad.float(), None
        optimizer.step()
        model.module.weight.data.copy_(masters[0])
