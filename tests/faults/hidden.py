"""Faults that hide between the families: training goes on, and part of the model quietly does not."""

import types

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.faults.cases import fault as any_fault
from tests.faults.gradient import BranchNet, unsorted
from tests.toys import Net, Toy, TwoOptimizers, my_rank


def fault(*arguments, **keys):
    return any_fault(*arguments, parity=False, **keys)


@fault("step.replaced-parameter", "table.weight", strategy="single")
class ReplacedInMidRun(Toy):
    def zero(self, optimizers):
        if self.step == 2:
            self.net.table.weight = nn.Parameter(self.net.table.weight.detach().clone())
            if self.fixed:
                optimizers[0] = self.optimizer(self.net)
        self.net.zero_grad()


@fault("gradient.non-finite", None, says="loss is not finite", attributes={"where": "loss"}, steps=7)
@fault("gradient.non-finite", None, says="skipped every update", attributes={"where": "gradient"}, steps=7)
class HiddenByTheScaler(Toy):
    def optimizer(self, model):
        self.scaler = torch.amp.GradScaler("cuda")
        return super().optimizer(model)

    def train_step(self, model, optimizers, batch):
        self.zero(optimizers)
        loss = self.loss(model, batch)
        gap = loss - loss.detach() + (1e-3 if self.fixed or self.step < 2 else 0)
        loss = loss + (gap.log() if self.where == "loss" else gap.sqrt()) * 1e-6
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizers[0])
        self.scaler.update()
        return loss


@fault("gradient.discarded", "table.weight", attributes={"cleared": 1})
@fault("gradient.discarded", "table.weight", severity="error", attributes={"cleared": 2})
class ClearedBeforeTheStep(TwoOptimizers):
    def after_backward(self):
        for module in () if self.fixed else (self.net.table, self.net.head)[: self.cleared]:
            module.zero_grad()


@fault("gradient.stale", "table.weight", says="applied again", strategy="single")
class OneBackwardForAll(Toy):
    def train_step(self, model, optimizers, batch):
        if self.fixed or self.step == 0:
            return super().train_step(model, optimizers, batch)
        return self.update(optimizers)


@fault("step.updated-twice", "head.bias", strategy="single")
class InTwoOptimizers(Toy):
    def optimizer(self, model):
        others = [model.table.weight, model.head.weight] if self.fixed else model.parameters()
        return [torch.optim.SGD(others, lr=0.01), torch.optim.Adam([model.head.bias])]


@fault("run.nothing-compared", None, remedy="With strategy dp or ddp", says="two replicas", strategy="dp")
class PastDataParallel(Toy):
    def loss(self, model, batch):
        return super().loss(model if self.fixed else model.module, batch)


@fault("run.nothing-compared", None, remedy="With strategy dp or ddp", says="No parameter is synchronised")
class NeverWrapped(Toy):
    def wrap(self, model):
        for parameter in model.parameters():
            parameter.data += my_rank() / 100
        return super().wrap(model) if self.fixed else model


@fault("run.nothing-compared", None, remedy="If no weight changes", says="No update changed any weight")
class LostInRounding(Toy):
    def optimizers(self, model):
        return [torch.optim.SGD(model.parameters(), lr=0.01 if self.fixed else 1e-20)]


class BoxNet(Net):
    def forward(self, box):
        return super().forward(box if isinstance(box, torch.Tensor) else box.ids.to(self.head.bias.device))


@fault("placement.unsplit-input", None, severity="error", strategy="dp")
class BoxedInput(Toy):
    def model(self):
        return BoxNet()

    def loss(self, model, batch):
        return model(batch[0] if self.fixed else types.SimpleNamespace(ids=batch[0])).square().mean()


class RememberingNet(Net):
    def __init__(self, kept):
        super().__init__()
        self.kept, self.penalty = kept, None
        self.register_buffer("mean", None)
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def mix(self, x):
        if self.kept:
            setattr(self, self.kept, x.mean() if self.kept == "penalty" else x.detach().mean(0))
        return x


@fault("placement.update-lost", "mean", severity="error", attributes={"kept": "mean"}, strategy="dp")
@fault("placement.update-lost", "penalty", attributes={"kept": "penalty"}, strategy="dp")
@fault("placement.update-lost", "cache", attributes={"kept": "cache"}, strategy="dp")
class RememberedOnReplicas(Toy):
    def model(self):
        return RememberingNet(None if self.fixed else self.kept)


class KeywordNet(Net):
    def forward(self, ids, *, adj):
        return self.head(self.table(ids) @ adj.to_dense())


@fault("gradient.invalid-sparse", "KeywordNet's input[1]['adj']", strategy="single", device="cpu")
class InvalidKeywordInput(Toy):
    def model(self):
        return KeywordNet()

    def loss(self, model, batch):
        return model(batch[0], adj=unsorted(self.fixed)).square().mean()


@fault("step.non-finite", "table.weight", severity="warning", remedy="Before the first update")
class BornInfinite(Toy):
    def model(self):
        model = Net(rows=31)
        model.table.weight.data[30] = -1e4 if self.fixed else -torch.inf
        return model


@fault("step.non-finite", "head.bias", says="At the end", strategy="single")
class SpoiltAtTheEnd(Toy):
    def update(self, optimizers):
        super().update(optimizers)
        if self.step == 3:
            self.net.head.bias.data -= 3e38 * (0.0 if self.fixed else 10.0)


@fault("step.gradients-differ", "table.weight", remedy="If it came after DDP", attributes={"how": "unfrozen"})
@fault("step.weights-differ", "shift", attributes={"how": "added"})
class AfterWrapping(Toy):
    def model(self):
        model = Net()
        model.mix = lambda x: x + getattr(model, "shift", 0)
        return model

    def wrap(self, model):
        def change():
            model.requires_grad_(True)
            if self.how == "added":
                model.shift = nn.Parameter(model.head.bias.new_full((4,), my_rank() / 10))
                self.sgd.add_param_group({"params": [model.shift]})

        model.table.requires_grad_(self.how != "unfrozen")
        if self.fixed:
            change()
        wrapped = super().wrap(model)
        if not self.fixed:
            change()
        return wrapped

    def optimizer(self, model):
        self.sgd = super().optimizer(model)
        return self.sgd


@fault("gradient.unreached", "extra.weight", severity="error", remedy="Under DDP")
class UnusedInTheLastStep(Toy):
    def model(self):
        return BranchNet(nn.Embedding(30, 4))

    def wrap(self, model):
        return super().wrap(model, find_unused_parameters=self.fixed)

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0], torch.tensor(self.step != 3)), batch[1])


class FunctionalNet(Net):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.codes = sparse, nn.Parameter(torch.zeros(30, 4))

    def forward(self, ids):
        return self.head(self.table(ids) + nn.functional.embedding(ids[:, 0], self.codes, sparse=self.sparse))


@fault("gradient.undeclared-sparse", "codes")
class FunctionalLookup(Toy):
    def model(self):
        return FunctionalNet(sparse=not self.fixed)


@fault("gradient.sparse-operation", "table.weight.grad", attributes={"operation": "clamp"}, strategy="single")
@fault("gradient.sparse-operation", "table.weight.grad", attributes={"operation": "values"}, strategy="single")
class DenseCodeOnSparseGradient(Toy):
    def after_backward(self):
        gradient = self.net.table.weight.grad
        gradient = gradient.coalesce().values() if self.fixed else gradient
        print(gradient.clamp(-1, 1) if self.operation == "clamp" or self.fixed else gradient.values())


class TwiceNet(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.layer = reentrant, nn.Linear(4, 4, bias=False)

    def mix(self, x):
        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=self.reentrant)
        return x


@fault("gradient.ready-twice", "layer.weight")
class CheckpointedTwice(Toy):
    def model(self):
        return TwiceNet(reentrant=not self.fixed)


@fault("placement.shapes-differ", "table.weight", says="[31, 4] on rank 1 and [30, 4] on rank 0")
class VocabularyByRank(Toy):
    def model(self):
        rows = torch.tensor(30 + my_rank())
        if self.fixed:
            dist.all_reduce(rows, dist.ReduceOp.MAX)
        return Net(rows=int(rows))


@fault("placement.operands-differ", "projection")
class ProjectionByRank(Toy):
    def model(self):
        model, generator = Net(), torch.Generator().manual_seed(0 if self.fixed else my_rank())
        model.projection = torch.rand(4, 4, generator=generator).cuda()
        model.mix = lambda x: x @ model.projection
        return model


@fault("step.lost-on-resume", "table.weight", severity="warning", says="exp_avg")
class ResumedWithoutSparseAdam(TwoOptimizers):
    def zero(self, optimizers):
        if self.step == 2:
            saved = [optimizer.state_dict() for optimizer in optimizers]
            self.net.load_state_dict(self.net.state_dict())
            optimizers[:] = self.optimizer(self.net)
            for index in (0, 1) if self.fixed else (1,):
                optimizers[index].load_state_dict(saved[index])
        super().zero(optimizers)


@fault("gradient.still-scaled", "table.weight", severity="error", says="applied", attributes={"clip": False}, steps=2)
@fault("gradient.still-scaled", None, severity="error", says="clipped", attributes={"clip": True}, steps=2)
class NeverUnscaled(TwoOptimizers):
    def optimizer(self, model):
        self.scaler = torch.amp.GradScaler("cuda")
        return super().optimizer(model)

    def train_step(self, model, optimizers, batch):
        self.zero(optimizers)
        self.scaler.scale(loss := self.loss(model, batch)).backward()
        if self.fixed:
            self.scaler.unscale_(optimizers[1])
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.net.head.parameters(), 1.0)
        self.scaler.step(optimizers[1])
        self.scaler.step(optimizers[0]) if self.fixed or self.clip else optimizers[0].step()
        self.scaler.update()
        return loss


@fault("step.eval-mode", None, says="eval mode", device="cpu")
class LeftInEvalMode(Toy):
    def model(self):
        return torch.nn.Sequential(Net(), torch.nn.Dropout(0.2))

    def after_backward(self):
        if self.step == 1 and my_rank() == 0:
            self.net.train(self.fixed)
