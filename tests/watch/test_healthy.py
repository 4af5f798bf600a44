"""Healthy training, written as scripts write it, where the hooks must count the steps themselves.

The corpus has BatchNorm, evaluation and an EMA on rank 0, model-parallel tables, frozen and unused parameters, Join and
a partitioned graph.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, Adam, SparseAdam

import rig
from tests.toys import Net, roots

STEPS = 6
PATTERNS = []
pattern = PATTERNS.append


def losses(model, steps=STEPS):
    for step in range(steps):
        ids = torch.randint(30, (8, 3), generator=torch.Generator().manual_seed(step))
        yield model(ids[dist.get_rank() :: 2]).square().mean()


def train(model, *optimizers, between=lambda: None):
    for loss in losses(model):
        model.zero_grad()
        loss.backward()
        between()
        for optimizer in optimizers:
            optimizer.step()


@pattern
def several_optimizers(net):
    train(DDP(net), SparseAdam(net.table.parameters()), Adam(net.head.parameters()))


@pattern
def accumulation(net):
    model, optimizer = DDP(net), SGD(net.parameters(), 0.01)
    each = losses(model, 3 * STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for last in (False, False, True):
            with contextlib.nullcontext() if last else model.no_sync():
                next(each).backward()
        optimizer.step()


@pattern
def sharded_optimizer(net):
    net.table.sparse = False
    train(DDP(net), ZeroRedundancyOptimizer(net.parameters(), Adam, lr=0.01))


@pattern
def learning_rate_of_zero(net):
    train(DDP(net), SGD(net.parameters(), 0.0))


@pattern
def scaler_skips_on_all_ranks(net):
    model, optimizer = DDP(net), SGD(net.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
    for loss in losses(model, STEPS + 1):
        optimizer.zero_grad()
        scaler.scale(loss * 8).backward()
        scaler.step(optimizer)
        scaler.update()


@pattern
def one_whole_graph_on_every_rank(net):
    model, optimizer, graph = DDP(net), SGD(net.parameters(), 0.01), torch.arange(30).view(10, 3)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(graph)[dist.get_rank() :: 2].square().mean().backward()
        optimizer.step()


@pattern
def second_model_on_rank_zero(net):
    probe = nn.Linear(4, 1)
    own = Adam(probe.parameters())

    def train_probe():
        if dist.get_rank() == 0:
            own.zero_grad()
            probe(net.table.weight.detach()).square().mean().backward()
            own.step()

    train(DDP(net), SGD(net.parameters(), 0.01), between=train_probe)


@pattern
def all_reduce_by_hand(net):
    train(net, SGD(net.parameters(), 0.01), between=lambda: [dist.all_reduce(p.grad.div_(2)) for p in net.parameters()])


@pattern
def clipping_by_norm(net):
    train(DDP(net), SGD(net.parameters(), 0.01), between=lambda: nn.utils.clip_grad_norm_(net.head.parameters(), 0.1))


@pattern
def all_reduce_by_hand_then_clipping_by_value(net):
    def reduce():
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad.div_(2))
        nn.utils.clip_grad_value_(net.head.parameters(), 0.1)

    train(net, SGD(net.parameters(), 0.01), between=reduce)


@pattern
def only_the_head(net):
    net.table.requires_grad_(False)
    train(DDP(net), Adam(net.head.parameters()))


@pattern
def gan(net):
    net.table.sparse = False
    generator, critic = DDP(net.table), DDP(net.head)
    turns = [(1, Adam(critic.parameters())), (-1, Adam(generator.parameters()))]
    for step in range(STEPS):
        for sign, optimizer in turns:
            fake = generator(torch.tensor([[step, 7 + dist.get_rank()]]))
            optimizer.zero_grad()
            (sign * critic(fake).sum()).backward()
            optimizer.step()


@pattern
def closure(net):
    model, optimizer = DDP(net), SGD(net.parameters(), 0.01)
    each = losses(model)
    for _ in range(STEPS):
        optimizer.step(lambda: (optimizer.zero_grad(), next(each).backward())[1])


@pattern
def fp16_compression(net):
    net.table.sparse = False
    (model := DDP(net)).register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, SGD(net.parameters(), 0.01))


@pattern
def local_sgd(net):
    net.table.sparse = False
    state = post_localSGD_hook.PostLocalSGDState(None, None, start_localSGD_iter=2, post_local_gradient_allreduce=False)
    (model := DDP(net)).register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(SGD(net.parameters(), 0.01), PeriodicModelAverager(period=3, warmup_steps=2)))


@pattern
def power_sgd(net):
    net.table.sparse = False
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    (model := DDP(net)).register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, SGD(net.parameters(), 0.01))


@pytest.mark.distributed(device="cpu")
@pytest.mark.parametrize("script", PATTERNS, ids=lambda script: script.__name__)
def test_passes_without_a_warning(script, tmp_path):
    torch.manual_seed(0)
    with rig.watch(out=tmp_path) as watch:
        script(Net())
    assert (watch.report.verdict, roots(watch.report), watch.report.run.steps) == ("pass", [], STEPS), str(watch.report)
    assert watch.report.checks["step"].status == "passed"
