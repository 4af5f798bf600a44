from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather

from tests.faults.cases import fault
from tests.toys import DuplicateDroppingTable, Net, Toy, TwoOptimizers, my_rank, world_size


@fault("parity.replay-differs", "table.weight", says="1.01 x the reference", strategy="dp")
@fault("parity.replay-differs", "table.weight", says="1.01 x the reference", strategy="single")
class ScaledByTheWrapper(Toy):
    def wrap(self, model):
        if not self.fixed:
            model.table.weight.register_hook(lambda gradient: gradient * 1.01)
        return super().wrap(model)


@fault("parity.replay-differs", "table.weight", remedy="With a communication hook", says="3.00 x", world_size=3)
class SummingHook(Toy):
    def wrap(self, model):
        def reduce(state, bucket):
            gradient = bucket.buffer()
            if self.fixed or not gradient.is_sparse:
                gradient.div_(world_size())
            return dist.all_reduce(gradient, async_op=True).get_future().then(lambda done: done.value()[0])

        wrapped = super().wrap(model)
        wrapped.register_comm_hook(None, reduce)
        return wrapped


@fault("parity.global-batch-differs", "table.weight", says="The first wrong module is head: a sample's gradient is")
@fault("parity.global-batch-differs", "table.weight", dtype="bf16")
class MeanOverOwnLabels(Toy):
    def loss(self, model, batch):
        labelled = batch[1] > 0
        total, count = ((model(batch[0]) - batch[1]).square() * labelled).sum(), labelled.sum()
        if not self.fixed:
            return total / count
        dist.all_reduce(count)
        return total / count * dist.get_world_size()


@fault(
    "parity.global-batch-differs",
    "table.weight",
    remedy="If it is too large by the world size",
    says="2.00 x the reference, the world size: summed, not averaged",
)
class ReducedAgain(Toy):
    def after_backward(self):
        if not self.fixed:
            dist.all_reduce(self.net.table.weight.grad)


@fault("parity.global-batch-differs", "table.weight", remedy="If the loss is a sum", says="0.50 x")
class SummedLoss(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * len(batch[1]) / 24 * (world_size() if self.fixed else 1)


@fault(
    "parity.global-batch-differs", "table.weight", remedy="If it has another factor", says="head: its gradient is 1.5 x"
)
class ScaledByTheBatchSize(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (1 if self.fixed else 1 + (24 - len(batch[1])) / 24)


class CentredNet(Net):
    def __init__(self, by_batch):
        super().__init__()
        self.centre = Centre(0 if by_batch else 1)

    def mix(self, x):
        return self.centre(x)


class Centre(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x - x.mean(self.dim, keepdim=True)


@fault(
    "parity.global-batch-differs",
    "table.weight",
    remedy="If an output differs",
    says="is centre: its output differs",
    strategy="dp",
)
class CentredOnItsOwnChunk(Toy):
    def model(self):
        return CentredNet(by_batch=not self.fixed)


@fault(
    "parity.global-batch-differs",
    "head.weight",
    remedy="If only parameters' gradients differ",
    says="is head: only its parameters'",
)
class ClampedBeforeTheReduction(Toy):
    def model(self):
        model = Net()
        if not self.fixed:
            model.head.weight.register_hook(lambda gradient: gradient.clamp(min=0))
        return model

    def after_backward(self):
        self.net.head.weight.grad.clamp_(min=0)


@fault("parity.wrong-shards", "table.weight", says="lack samples", attributes={"how": "dropped"})
@fault("parity.wrong-shards", "table.weight", says="repeat samples", attributes={"how": "repeated"})
class BadShards(Toy):
    def batch(self, step, rank, world_size):
        if self.fixed or world_size == 1:
            return super().batch(step, rank, world_size)
        if self.how == "repeated":
            return super().batch(step, 0, world_size)
        return tuple(part[rank:] for part in super().batch(step, rank, world_size))


@fault("parity.wrong-kernel", "table.weight", says="lookup's gradient", strategy="single")
class DuplicatesDropped(Toy):
    def model(self):
        model = Net()
        model.table = nn.Embedding(30, 4, sparse=True) if self.fixed else DuplicateDroppingTable(30, 4, sparse=True)
        model.mix = lambda vectors: vectors.mean(1)
        return model


@fault(
    "parity.saturated-sum",
    "table.weight",
    says="bfloat16",
    dtype="bf16",
    silence="step.never-changed",
    fixed_keys={"autocast": True},
)
class OneIdInHalfPrecision(Toy):
    def batch(self, step, rank, world_size):
        return torch.zeros(8 // world_size, 500, dtype=torch.long)

    def loss(self, model, batch):
        return model(batch).float().mean() / 500


@fault("parity.update-differs", "table.weight", says="2.00 x")
class SteppedOnceForEachRank(Toy):
    def update(self, optimizers):
        for _ in range(1 if self.fixed else world_size()):
            super().update(optimizers)


class MixingNet(Net):
    def mix(self, x):
        return torch.sparse.mm(self.mixer, x.t()).t()


@fault("step.lost-on-resume", "mixer", remedy="For a tensor attribute", says="trained", strategy="single", resume=2)
class TrainedSparseAttribute(Toy):
    def model(self):
        model = MixingNet()
        model.mixer = torch.eye(4).to_sparse().cuda().requires_grad_()
        return model

    def optimizer(self, model):
        return torch.optim.SGD([*model.parameters(), model.mixer], lr=0.02)

    def save(self, model, optimizers, schedulers, folder):
        super().save(model, optimizers, schedulers, folder)
        torch.save(model.mixer.detach(), folder / "mixer.pt")

    def load(self, model, optimizers, schedulers, folder):
        super().load(model, optimizers, schedulers, folder)
        if self.fixed:
            with torch.no_grad():
                model.mixer.copy_(torch.load(folder / "mixer.pt"))


@fault("step.lost-on-resume", "table.weight", says="SparseAdam's state", resume=2)
@fault("step.lost-on-resume", "table.weight", says="SparseAdam's state", resume=1, strategy="dp")
class CheckpointWithOneOptimizer(TwoOptimizers):
    def save(self, model, optimizers, schedulers, folder):
        if my_rank() == 0:
            torch.save([each.state_dict() for each in (model, *optimizers)], folder / "last.pt")

    def load(self, model, optimizers, schedulers, folder):
        weights, sparse, dense = torch.load(folder / "last.pt", map_location="cpu")
        model.load_state_dict(weights)
        optimizers[1].load_state_dict(dense)
        if self.fixed:
            optimizers[0].load_state_dict(sparse)


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(30, 1))

    def forward(self, ids):
        return self.rows[ids].sum(1)


@fault(
    "step.lost-on-resume",
    "rows",
    remedy="At another world size",
    says="saved at world size 2, and loaded at 1",
    strategy="fsdp",
    device="cpu",
    steps=2,
    resume=1,
    resume_world_size=1,
)
class OneFileForEachShard(Toy):
    """Its loader copies as many rows as fit."""

    def model(self):
        return Rows()

    def save(self, model, optimizers, schedulers, folder):
        torch.save(model.rows.to_local().detach(), folder / f"{my_rank()}.pt")

    def load(self, model, optimizers, schedulers, folder):
        shards = [torch.load(path) for path in sorted(folder.iterdir())]
        saved = torch.cat(shards).chunk(world_size())[my_rank()] if self.fixed else shards[my_rank() % len(shards)]
        own = model.rows.to_local().detach()
        own[: len(saved)] = saved[: len(own)]


@fault(
    "parity.global-batch-differs", "table.weight", remedy="If the loss pairs samples", severity="warning", device="cpu"
)
class LocalNegatives(Toy):
    def model(self):
        return nn.Sequential(OrderedDict(table=nn.EmbeddingBag(30, 4, sparse=True)))

    def loss(self, model, batch):
        queries, keys = model(torch.cat([batch[0][:, :1], batch[0][:, 1:2]])).chunk(2)
        labels = torch.arange(len(queries))
        if self.fixed and world_size() > 1:
            keys, labels = torch.cat(all_gather(keys)), labels + my_rank() * len(labels)
        return nn.functional.cross_entropy(queries @ keys.T, labels)
