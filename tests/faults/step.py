import contextlib

import torch
import torch.distributed as dist
from torch import nn

from tests.faults.cases import fault
from tests.toys import Net, Toy, TwoOptimizers, my_rank


@fault("step.gradients-differ", "table.weight", says="rank 1 against rank 0")
class LocalScale(Toy):
    def loss(self, model, batch):
        self.scale = batch[1].abs().mean()
        return super().loss(model, batch)

    def after_backward(self):
        if self.fixed:
            dist.all_reduce(self.scale.div_(dist.get_world_size()))
        self.net.table.weight.grad.mul_(self.scale)


@fault("step.gradients-differ", "table.weight", remedy="If DDP did not reduce", attributes={"by": "module"})
@fault("step.gradients-differ", "table.weight", remedy="If DDP did not reduce", attributes={"by": "no_sync"})
class Unreduced(Toy):
    def loss(self, model, batch):
        with model.no_sync() if self.by == "no_sync" and not self.fixed else contextlib.nullcontext():
            return super().loss(model.module if self.by == "module" and not self.fixed else model, batch)


@fault("step.hyperparameters-differ", "table.weight", says="lr is 0.02 on rank 1 and 0.01 on rank 0")
class SchedulerOnRankZero(Toy):
    def schedulers(self, optimizers):
        return torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5) if self.fixed or my_rank() == 0 else ()


@fault("step.weights-differ", "head.bias", says="rank 2 against ranks 0, 1", world_size=3)
class EditedOnOneRank(Toy):
    def zero(self, optimizers):
        super().zero(optimizers)
        if self.step == 2:
            self.net.head.bias.data += my_rank() == 2
            if self.fixed:
                dist.broadcast(self.net.head.bias.data, 2)


@fault("step.weights-differ", "table.weight", remedy="With max_norm", says="max_norm")
@fault("placement.update-lost", "table.weight", remedy="With max_norm", severity="error", strategy="dp")
class MaxNorm(Toy):
    def model(self):
        return Net(max_norm=None if self.fixed else 1.0)

    def update(self, optimizers):
        super().update(optimizers)
        if self.fixed:
            with torch.no_grad():
                self.net.table.weight.renorm_(2, 0, 1.0)


@fault("step.state-differs", "table.weight", says="step is 1 on rank 1 and 3 on rank 0")
class StateResetOnOneRank(TwoOptimizers):
    def update(self, optimizers):
        if self.step == 2 and (self.fixed or my_rank() == 1):
            optimizers[0].state.clear()
        super().update(optimizers)


@fault("step.state-differs", "table.weight", remedy="After Join", attributes={"by": "even"}, steps=2)
@fault("step.state-differs", "table.weight", remedy="After Join", attributes={"by": "stateless"}, steps=2)
class JoinWithState(Toy):
    def optimizer(self, model):
        return (torch.optim.SGD if self.fixed and self.by == "stateless" else torch.optim.Adagrad)(model.parameters())

    def train_step(self, model, optimizers, batch):
        with model.join():
            for _ in range(3 if self.fixed and self.by == "even" else 2 + my_rank()):
                loss = super().train_step(model, optimizers, batch)
        return loss


@fault("step.skipped", "table.weight", says="Rank 1 skipped", attributes={"at": 1})
@fault("step.skipped", "table.weight", says="Rank 1 skipped", attributes={"at": 3})
class SkippedOnOneRank(Toy):
    def update(self, optimizers):
        spike = torch.tensor(int(self.step == self.at and my_rank() == 1), device=self.net.head.bias.device)
        if self.fixed:
            dist.all_reduce(spike)
        if not spike:
            super().update(optimizers)


@fault("step.unsynchronised", "table.weight", severity="error", attributes={"by": "wrapping"})
@fault("step.unsynchronised", "table.weight", severity="error", attributes={"by": "rank_local"})
class TableOutsideDDP(Toy):
    @property
    def rank_local(self):
        return ["table"] if self.fixed and self.by == "rank_local" else []

    def wrap(self, model):
        if self.fixed:
            return super().wrap(model)
        model.head = super().wrap(model.head)
        return model


@fault("step.replaced-parameter", "table.weight")
class TableGrownLate(Toy):
    def optimizer(self, model):
        optimizer = super().optimizer(model)
        model.table = nn.EmbeddingBag(40, 4, sparse=True, device=model.head.bias.device)
        return super().optimizer(model) if self.fixed else optimizer


@fault("step.not-optimized", "table.weight")
class TableInNoOptimizer(Toy):
    def optimizer(self, model):
        return super().optimizer(model if self.fixed else model.head)


class DecayingSparseAdam(torch.optim.SparseAdam):
    def __init__(self, parameters, only_touched):
        super().__init__(parameters)
        self.only_touched = only_touched

    @torch.no_grad()
    def step(self):
        super().step()
        (weight,) = self.param_groups[0]["params"]
        weight[weight.grad.coalesce().indices()[0] if self.only_touched else slice(None)] *= 0.99


@fault("step.untouched-rows", "table.weight", says="had no gradient", strategy="single")
@fault("step.untouched-rows", "table.weight", strategy="ddp")
class DecayOfEveryRow(Toy):
    def model(self):
        return Net(rows=40)

    def optimizer(self, model):
        return [DecayingSparseAdam(model.table.parameters(), self.fixed), torch.optim.Adam(model.head.parameters())]


@fault("step.non-finite", "table.weight", strategy="single", steps=1)
class HugeLearningRate(Toy):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.01 if self.fixed else 3e38)

    def loss(self, model, batch):
        return super().loss(model, batch) * 100


@fault("step.non-finite", "table.weight", remedy="In fp16", attributes={"eps": 1e-4}, dtype="fp16")
@fault(
    "step.non-finite",
    "table.weight",
    remedy="In fp16",
    attributes={"eps": 1e-8},
    dtype="fp16",
    fixed_keys={"autocast": True},
)
class EpsilonUnderflow(Toy):
    def model(self):
        return Net(rows=40, sparse=False)

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), eps=self.eps if self.fixed else 1e-8)


@fault("step.not-optimized", "table.weight", severity="error", remedy="If the step raises", says="raised", parity=False)
class EveryStepRaises(Toy):
    def optimizer(self, model):
        table = torch.optim.SparseAdam if self.fixed else torch.optim.Adam
        return [torch.optim.Adam(model.head.parameters()), table(model.table.parameters())]

    def update(self, optimizers):
        with contextlib.suppress(RuntimeError):
            super().update(optimizers)
