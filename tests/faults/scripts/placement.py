"""Faults in how a model and its operands are set up."""

import torch
import torch.distributed as dist
from torch import nn

from tests.faults.cases import script_fault
from tests.faults.scripts.training import batches, step, train_on_batches, wrapped


@script_fault("placement.order-differs", "b.weight")
def layers_are_made_in_the_order_of_a_set(fixed):
    class Towers(nn.ModuleDict):
        def forward(self, x):
            return self["a"](x) - self["b"](x.square())

    names = ["ab", "ba"][dist.get_rank()]
    train_on_batches(lambda: Towers([(name, nn.Linear(4, 1)) for name in (sorted(names) if fixed else names)]))


@script_fault("placement.sparse-size", "adjacency", raises=RuntimeError)
def a_sparse_matrix_has_no_size(fixed):
    model, optimizer = wrapped()
    adjacency = torch.sparse_coo_tensor([[0, 3], [1, 2]], [1.0, 1.0], *[(4, 4)] * fixed)
    for x in batches():
        step(model, optimizer, torch.sparse.mm(adjacency, x))


@script_fault("placement.wrapper-attribute", says="`in_features`", raises=AttributeError)
def the_wrapper_is_asked_for_an_attribute(fixed):
    model, optimizer = wrapped(lambda: nn.Linear(4, 1))
    for x in batches():
        step(model, optimizer, x / (model.module if fixed else model).in_features)


@script_fault("placement.uninitialised", "1.positions")
def a_buffer_is_not_computed_after_to_empty(fixed):
    def net():
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4, 1), nn.Identity())
            model[1].register_buffer("positions", torch.arange(8.0), persistent=False)
        model.to_empty(device="cpu")[0].reset_parameters()
        if fixed:
            model[1].positions.copy_(torch.arange(8.0))
        return model

    train_on_batches(net)


@script_fault("placement.operands-differ", "Linear#2.weight")
def a_frozen_teacher_starts_from_the_ranks_seed(fixed):
    model, optimizer = wrapped(lambda: nn.Linear(4, 1))
    torch.manual_seed(0 if fixed else dist.get_rank())
    teacher = nn.Linear(4, 4, bias=False).requires_grad_(False)
    for x in batches():
        step(model, optimizer, teacher(x))


@script_fault("placement.collective-operands", says="all_gather", raises=RuntimeError)
def a_gather_gets_too_few_tensors(fixed):
    train_on_batches(None)
    dist.all_gather([torch.zeros(2) for _ in range(2 if fixed else 1)], torch.ones(2))


@script_fault("placement.uninitialised", "scale", severity="error", says="uses it")
def a_buffer_in_use_loses_its_values_to_to_empty(fixed):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x + self.scale.nan_to_num().tanh())

    def net():
        model = Scaled(4, 1)
        model.register_buffer("scale", scale := torch.rand(4), persistent=False)
        model.to_empty(device="cpu").reset_parameters()
        if fixed:
            model.scale.copy_(scale)
        return model

    train_on_batches(net)
