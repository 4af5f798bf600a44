"""Correct training that a naive checker would flag."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

from tests.toys import LAYOUTS, Net, Toy, TwoOptimizers, my_rank, roots, sparse


class Dense(Toy):
    def model(self):
        return Net(sparse=False)


class NormsAndDropout(Toy):
    def model(self):
        normed = [nn.utils.spectral_norm(nn.Linear(4, 4)), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))]
        return nn.Sequential(Net().table, nn.BatchNorm1d(4), nn.Dropout(0.3), *normed, nn.Tanh(), nn.Linear(4, 1))


class RecurrentNet(Net):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4)

    def mix(self, x):
        return self.rnn(torch.stack([x, x]))[0][-1]


class Recurrent(Toy):
    def model(self):
        return RecurrentNet()


class EvaluationAndAverageOnRankZero(Toy):
    def optimizer(self, model):
        self.average = copy.deepcopy(model) if my_rank() == 0 else None
        return super().optimizer(model)

    def update(self, optimizers):
        super().update(optimizers)
        if self.average is not None:
            with torch.no_grad():
                for mean, parameter in zip(self.average.parameters(), self.net.parameters(), strict=True):
                    mean.lerp_(parameter, 0.1)
                self.average(torch.zeros(2, 3, dtype=torch.long, device=mean.device))


class Accumulation(TwoOptimizers):
    def train_step(self, model, optimizers, batch):
        for index, part in enumerate(zip(batch[0].chunk(3), batch[1].chunk(3), strict=True)):
            with model.no_sync() if index < 2 and hasattr(model, "no_sync") else contextlib.nullcontext():
                self.loss(model, part).backward()
        if self.step % 2:
            self.update(optimizers)
            self.zero(optimizers)


class ZeroedInPlace(TwoOptimizers):
    def zero(self, optimizers):
        self.net.zero_grad(set_to_none=False)


class Sharded(Dense):
    def optimizer(self, model):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)


class TablePerRank(Toy):
    rank_local = ("table.*",)


class OnlyTheHead(Toy):
    def model(self):
        model = Net()
        model.table.requires_grad_(False)
        return model


class WarmUpFromZero(Toy):
    def schedulers(self, optimizers):
        return torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: step / 4)


class Plateau(Toy):
    def schedulers(self, optimizers):
        return [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0)]


class Scaled(Toy):
    """The scale starts so high that the first steps overflow, and the scaler skips them."""

    def optimizer(self, model):
        self.scaler = torch.amp.GradScaler("cuda", init_scale=2.0**127, backoff_factor=2.0**-60)
        return super().optimizer(model)

    def train_step(self, model, optimizers, batch):
        self.zero(optimizers)
        self.scaler.scale(self.loss(model, batch) * 8).backward()
        self.scaler.step(optimizers[0])
        self.scaler.update()


class ScaledAndFused(Scaled, Dense):
    def optimizer(self, model):
        super().optimizer(model)
        return torch.optim.Adam(model.parameters(), fused=True)


class Closure(Toy):
    def train_step(self, model, optimizers, batch):
        def closure():
            self.zero(optimizers)
            loss = self.loss(model, batch)
            loss.backward()
            return loss

        return optimizers[0].step(closure)


class Adversarial(Dense):
    """The first loss leaves gradients in the other optimizer's parameters, which are cleared before their turn."""

    def optimizer(self, model):
        return [torch.optim.Adam(model.table.parameters()), torch.optim.Adam(model.head.parameters())]

    def train_step(self, model, optimizers, batch):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            (sign * self.loss(model, batch)).backward()
            optimizer.step()


class OwnAllReduce(Dense):
    def wrap(self, model):
        return model

    def after_backward(self):
        for parameter in self.net.parameters():
            dist.all_reduce(parameter.grad.div_(2))


class Clipped(Dense):
    def after_backward(self):
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        nn.utils.clip_grad_value_(self.net.parameters(), 0.1)


class Compressed(Dense):
    def wrap(self, model):
        wrapped = super().wrap(model, gradient_as_bucket_view=True)
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return wrapped


class LowRank(Dense):
    def wrap(self, model):
        wrapped = super().wrap(model)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return wrapped


class CheckpointedNet(Net):
    def mix(self, x):
        return checkpoint(torch.tanh, checkpoint(torch.sin, x, use_reentrant=True), use_reentrant=False)


class Checkpointed(Toy):
    def model(self):
        return CheckpointedNet()


class Lazy(Toy):
    def model(self):
        model = Net()
        model.head = nn.LazyLinear(1)
        return model


class Momentum(Toy):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


class Adagrad(Toy):
    def optimizer(self, model):
        return torch.optim.Adagrad(model.parameters())


class Partitioned(Toy):
    def model(self):
        model = Net()
        model.adj = torch.eye(3 + my_rank()).to_sparse()
        return model


class EveryLayout(Toy):
    def model(self):
        model = Net()
        model.operands = [sparse(torch.eye(4), layout) for layout in LAYOUTS]
        entries = torch.tensor([[0, 1, 1], [1, 0, 0]]), torch.tensor([1.0, 2.0, 3.0])
        model.reordered = torch.sparse_coo_tensor(*(part.roll(my_rank(), -1) for part in entries), (2, 2))
        return model


ANYWHERE = [NormsAndDropout, Recurrent, Accumulation, ZeroedInPlace, Scaled, Closure, Adversarial, Lazy, Checkpointed]
UNDER_DDP = [
    *(EvaluationAndAverageOnRankZero, Sharded, TablePerRank, OnlyTheHead, WarmUpFromZero, Plateau, ScaledAndFused),
    *(OwnAllReduce, Clipped, Compressed, Momentum, Adagrad, Partitioned, EveryLayout),
]


@pytest.mark.parametrize(
    ("workload", "keys"),
    [(workload, {"strategy": "dp"}) for workload in ANYWHERE]
    + [(workload, {"strategy": "ddp"}) for workload in ANYWHERE + UNDER_DDP]
    + [(LowRank, {"device": "cpu"})],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(value.values()),
)
def test_passes_without_a_warning(workload, keys, run):
    report = run(workload(), **keys, steps=6)
    assert (report.verdict, [root for root in roots(report) if root[0] != "note"]) == ("pass", []), str(report)
    assert all(report.checks[family].status == "passed" for family in ("placement", "gradient", "step", "run"))


def test_a_top_level_parameter_can_be_rank_local(run):
    class GainPerRank(Toy):
        rank_local = ("gain",)

        def model(self):
            model = Net()
            model.gain = nn.Parameter(torch.ones(4))
            model.mix = lambda x: x * model.gain
            return model

    report = run(GainPerRank(), steps=2)
    assert (report.verdict, roots(report)) == ("pass", []), str(report)
    assert [each.what for each in report.checks["parity"].skipped][:1] == ["the gradient of gain"]


def test_synchronised_batch_norm_is_left_to_the_global_batch(run):
    class Synchronised(Toy):
        def model(self):
            return nn.Sequential(Net().table, nn.SyncBatchNorm(4), nn.Linear(4, 1))

    report = run(Synchronised(), steps=2)
    assert (report.verdict, [root for root in roots(report) if root[0] != "note"]) == ("pass", []), str(report)
    assert "shard replay" in [each.what for each in report.checks["parity"].skipped]
