"""Faults in what the ranks train on, and in how they combine their gradients."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, get_worker_info

from tests.faults.cases import fault
from tests.toys import Net, Toy, my_rank


@fault("data.same-samples", None, severity="error", attributes={"dropout": False}, parity=False)
@fault("data.same-samples", None, attributes={"dropout": True}, parity=False)
class Unsharded(Toy):
    def model(self):
        return torch.nn.Sequential(Net(), torch.nn.Dropout(0.2 * self.dropout))

    def batch(self, step, rank, world_size):
        return super().batch(step, rank if self.fixed else 0, world_size)


@fault("data.same-samples", None, severity="error", says="ranks 0, 2", world_size=3, device="cpu", parity=False)
class ShardedByLocalRank(Toy):
    def batch(self, step, rank, world_size):
        return super().batch(step, rank if self.fixed else rank % 2, world_size)


class Sampled(Toy):
    """An epoch is one step."""

    sampler = None

    def batch(self, step, rank, world_size):
        ids, target = super().batch(0, 0, 1)
        if self.sampler is None:
            self.sampler = self.build(ids, rank, world_size)
        self.begin(step)
        order = list(self.sampler)[:12]
        return ids[order], target[order]


@fault("data.repeated-shuffle", None, severity="error", says="same epoch", parity=False)
class EpochNeverSet(Sampled):
    def build(self, ids, rank, world_size):
        return DistributedSampler(ids, world_size, rank)

    def begin(self, epoch):
        self.sampler.set_epoch(epoch if self.fixed else 0)


@fault("data.repeated-shuffle", None, says="the same seed again", strategy="single", parity=False)
class SeededInEveryEpoch(Sampled):
    def build(self, ids, rank, world_size):
        return RandomSampler(ids)

    def begin(self, epoch):
        if not self.fixed:
            torch.manual_seed(0)


@fault("data.overlapping-shards", None, severity="error", says="rank 1", parity=False)
class SeededByRank(Sampled):
    def build(self, ids, rank, world_size):
        return DistributedSampler(ids, world_size, rank, seed=0 if self.fixed else rank)

    def begin(self, epoch):
        self.sampler.set_epoch(epoch)


class Numbers(IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 20, worker.num_workers) if self.sharded else range(20))


@fault("data.repeated-batches", None, says="2 steps", strategy="single", device="cpu", steps=6, parity=False)
class EveryWorkerReadsAll(Toy):
    def model(self):
        self.numbers = iter(DataLoader(Numbers(self.fixed), batch_size=None, num_workers=2))
        return super().model()

    def batch(self, step, rank, world_size):
        return super().batch(next(self.numbers), rank, world_size)


BY_USER = {"severity": "warning", "remedy": "By hand or in a communication hook", "parity": False}


@fault("reduction.not-the-mean", "table.weight", says="3 x", world_size=3, **BY_USER)
class HookSumsSparseGradients(Toy):
    def wrap(self, model):
        def reduce(state, bucket):
            gradient = bucket.buffer()
            if self.fixed or not gradient.is_sparse:
                gradient.div_(3)
            return dist.all_reduce(gradient, async_op=True).get_future().then(lambda done: done.value()[0])

        wrapped = super().wrap(model)
        wrapped.register_comm_hook(None, reduce)
        return wrapped


@fault("reduction.not-the-mean", "table.weight", says="averaged twice", **BY_USER)
class AveragedTwiceByHand(Toy):
    def wrap(self, model):
        return model

    def after_backward(self):
        for parameter in self.net.parameters():
            parameter.grad /= 4 if parameter.grad.is_sparse and not self.fixed else 2
            dist.all_reduce(parameter.grad)


@fault("reduction.not-the-mean", "table.weight", says="1.01 x", attributes={"how": "scale"}, parity=False)
@fault("reduction.not-the-mean", "table.weight", says="off the mean", attributes={"how": "row"}, parity=False)
class ChangedInsideBackward(Toy):
    """A callback that is queued from a callback runs after DDP's own."""

    def loss(self, model, batch):
        loss, queue = super().loss(model, batch), torch.autograd.Variable._execution_engine.queue_callback
        if not self.fixed:
            loss.register_hook(lambda _: queue(lambda: queue(self.change)))
        return loss

    def after_backward(self):
        if self.fixed:
            self.change()

    def change(self):
        values = self.net.table.weight.grad._values()
        values.mul_(1.01) if self.how == "scale" else values[3].zero_()


@fault("step.unsynchronised", "head.bias", remedy="If gradients are reduced by hand", severity="error", parity=False)
class NeverBroadcast(Toy):
    def wrap(self, model):
        model.head.bias.data += my_rank()
        if self.fixed:
            dist.broadcast(model.head.bias.data, 0)
        return model

    def after_backward(self):
        for parameter in self.net.parameters():
            dist.all_reduce(parameter.grad.div_(2))
