"""Faults of learning-rate schedules."""

import torch

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    batches,
    step,
    wrapped,
)


def scheduled(model, optimizer, scheduler):
    for x in batches():
        step(model, optimizer, x)
        scheduler.step()


@script_fault("step.lost-on-resume", remedy="For a scheduler", severity="warning", says="at its start")
def only_the_optimizer_is_restored(fixed):
    model, first = wrapped(optimizer=torch.optim.Adam)
    scheduled(model, first, earlier := torch.optim.lr_scheduler.StepLR(first, 4))
    scheduler = torch.optim.lr_scheduler.StepLR(second := torch.optim.Adam(model.parameters()), 4)
    second.load_state_dict(first.state_dict())
    if fixed:
        scheduler.load_state_dict(earlier.state_dict())
    scheduled(model, second, scheduler)


@script_fault("step.schedule-misplaced", says="T_max")
def a_schedule_in_epochs_is_stepped_for_each_batch(fixed):
    model, optimizer = wrapped()
    scheduled(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6 if fixed else 2))


@script_fault("step.schedule-misplaced", says="down to zero")
def the_schedule_is_divided_by_the_world_size_twice(fixed):
    model, optimizer = wrapped()
    scheduled(model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6 if fixed else 3))


@script_fault("step.schedule-misplaced", remedy="If it has another optimizer")
def the_optimizer_is_built_again_without_its_scheduler(fixed):
    model, first = wrapped()
    second = torch.optim.SGD(model.parameters(), 0.05)
    scheduled(model, second, torch.optim.lr_scheduler.StepLR(second if fixed else first, 1))


@script_fault("step.schedule-misplaced", remedy="On a plateau")
def a_plateau_scheduler_is_stepped_once_for_each_rank(fixed):
    model, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for number, x in enumerate(batches()):
        step(model, optimizer, x)
        for _ in range(1 if fixed else 2):
            scheduler.step(-number)
