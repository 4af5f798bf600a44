"""Models that are sharded with the script's own collectives, trained for real on CPU ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.autograd import Function
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import rig
from tests.toys import roots

STEPS = 3
WORDS, WIDTH = 12, 4
APART, DIVERGED = ("warning", "step.unsynchronised"), ("error", "step.unsynchronised")


def draw(seed):
    return torch.Generator().manual_seed(seed)


def summed(tensor, group=None, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor := tensor.clone(), op, group)
    return tensor


class CopyTo(Function):
    @staticmethod
    def forward(ctx, values, group):
        ctx.group = group
        return values

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient, ctx.group), None


class ReduceFrom(Function):
    @staticmethod
    def forward(ctx, values, group):
        return summed(values, group)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class GatherFrom(Function):
    @staticmethod
    def forward(ctx, values, group):
        ctx.group, parts = group, [torch.empty_like(values) for _ in range(group.size())]
        dist.all_gather(parts, values.contiguous(), group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(ctx.group.size(), -1)[ctx.group.rank()], None


class GatherSequence(Function):
    @staticmethod
    def forward(ctx, values, group):
        ctx.group, parts = group, [torch.empty_like(values) for _ in range(group.size())]
        dist.all_gather(parts, values.contiguous(), group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        return ScatterSequence.forward(ctx, gradient, ctx.group), None


class ScatterSequence(Function):
    @staticmethod
    def forward(ctx, values, group):
        ctx.group, own = group, torch.empty_like(values.chunk(group.size())[0])
        dist.reduce_scatter_tensor(own, values.contiguous(), group=group)
        return own

    @staticmethod
    def backward(ctx, gradient):
        return GatherSequence.forward(ctx, gradient, ctx.group), None


class Block(nn.Module):
    def __init__(self, group, idioms):
        super().__init__()
        self.group, self.idioms = [group], idioms
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH, bias=False)
        self.bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, values):
        [group], inner = self.group, self.norm(values)
        if "sequence" in self.idioms:
            inner = self.down(self.up(GatherSequence.apply(inner, group)).tanh())
            return values + ScatterSequence.apply(inner, group) + self.bias
        inner = self.down(self.up(CopyTo.apply(inner, group)).tanh())
        if "detached" in self.idioms:
            dist.all_reduce(inner.data, group=group)
        elif "in place" in self.idioms:
            dist.all_reduce(inner, group=group)
        else:
            inner = ReduceFrom.apply(inner, group)
        return values + inner + self.bias


class Megatron(nn.Module):
    """A vocabulary-parallel table, blocks of a column- and a row-parallel layer, and a tied output layer."""

    SHARDS = ("words", "up", "down")

    def __init__(self, group, idioms):
        super().__init__()
        self.group, self.idioms = [group], idioms
        self.words = nn.Embedding(WORDS // group.size(), WIDTH)
        self.blocks = nn.ModuleList(Block(group, idioms) for _ in range(2))
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        [group], rows, sequence = self.group, len(self.words.weight), "sequence" in self.idioms
        local = ids - group.rank() * rows
        held = (local >= 0) & (local < rows)
        values = (ScatterSequence if sequence else ReduceFrom).apply(self.words(local * held) * held[:, None], group)
        for block in self.blocks:
            recomputed = "checkpoint" in self.idioms or "reentrant" in self.idioms
            values = (
                checkpoint(block, values, use_reentrant="reentrant" in self.idioms) if recomputed else block(values)
            )
        scores = (GatherSequence if sequence else CopyTo).apply(self.mix(values), group) @ self.words.weight.T
        if "gathered scores" in self.idioms:
            return nn.functional.cross_entropy(GatherFrom.apply(scores, group), ids.flip(0))
        scores = scores - summed(scores.detach().amax(1), group, dist.ReduceOp.MAX)[:, None]
        right = ReduceFrom.apply(scores.gather(1, (local * held).flip(0)[:, None])[:, 0] * held.flip(0), group)
        return (ReduceFrom.apply(scores.exp().sum(1), group).log() - right).mean()


def megatron(rank, *idioms, tensor=None, data=None):
    tensor, shard = tensor or dist.group.WORLD, (tensor or dist.group.WORLD).rank()
    torch.manual_seed(rank if "seeded apart" in idioms else 0)
    net = Megatron(tensor, idioms)
    shards = {name for name, _ in net.named_parameters() if any(each in name for each in net.SHARDS)}
    for name, parameter in net.named_parameters():
        if name in shards and "one seed" not in idioms:
            parameter.data.normal_(0, 0.3, generator=draw(len(name) + 100 * shard))
    model = DDP(net, process_group=data) if "ddp" in idioms else net
    rate = 0.1 * (1 + shard * ("rates differ" in idioms))
    optimizer = torch.optim.SGD(
        [
            {"params": [p for n, p in net.named_parameters() if (n in shards) == own], "lr": rate if own else 0.1}
            for own in (True, False)
        ]
    )
    for step in range(STEPS):
        replica = rank if "own batches" in idioms else 0 if "one batch" in idioms else rank // tensor.size()
        optimizer.zero_grad()
        model(torch.randint(WORDS, (8,), generator=draw(10 * step + replica))).backward()
        for name, parameter in net.named_parameters():
            if "sequence" in idioms and name not in shards and "terms not summed" not in idioms:
                dist.all_reduce(parameter.grad, group=tensor)
            if "averaged" in idioms and not ("one forgotten" in idioms and name == "words.weight"):
                dist.all_reduce(parameter.grad.div_(data.size()), group=data)
        if "local clip" in idioms:
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
        optimizer.step()
    return net


class Exchange(Function):
    @staticmethod
    def forward(ctx, idioms, *features):
        ctx.idioms, sent = idioms, torch.stack(features, 1)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        return received

    @staticmethod
    def backward(ctx, gradient):
        dist.all_to_all_single(returned := torch.empty_like(gradient), gradient.contiguous())
        first, second = returned.div(2).unbind(1)
        if "swapped" in ctx.idioms:
            first, second = second, first
        return None, first, -second if "one negated" in ctx.idioms and dist.get_rank() else second


def tables(rank, *idioms):
    torch.manual_seed(rank if "seeded apart" in idioms else 0)
    bags = nn.ModuleList(nn.EmbeddingBag(20, WIDTH, sparse=True) for _ in range(2))
    net = nn.ModuleDict({"bags": bags, "top": nn.Linear(4 * WIDTH, 1)})
    top = net.top if "no wrapper" in idioms else DDP(net.top)
    forgotten = net.bags[1].weight if rank and "one not stepped" in idioms else None
    optimizer = torch.optim.SGD([each for each in net.parameters() if each is not forgotten], 0.1)
    for step in range(STEPS):
        ids = torch.randint(20, (2, 8, 3), generator=draw(10 * step + rank))
        features = [bag(each) for bag, each in zip(bags, ids, strict=True)]
        optimizer.zero_grad()
        if "functional" in idioms:
            received = functional.all_to_all_single_autograd(torch.stack(features, 1), None, None, dist.group.WORLD)
        elif "outside the graph" in idioms:
            received = Exchange.apply(idioms, *(each.detach() for each in features)).requires_grad_()
        else:
            received = Exchange.apply(idioms, *features)
        top(torch.cat(received.chunk(2), 1).flatten(1)).square().mean().backward()
        if "outside the graph" in idioms:
            dist.all_to_all_single(returned := torch.empty_like(received), received.grad)
            torch.autograd.backward(features, returned.unbind(1))
        optimizer.step()
    return net


def copies(rank, *idioms, group=None):
    """No wrapper, and no collective in the graph unless an idiom adds one."""
    torch.manual_seed(rank if "seeded apart" in idioms else rank // 2)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    optimizer, world = torch.optim.SGD(net.parameters(), 0.1), dist.group.WORLD
    for step in range(STEPS):
        optimizer.zero_grad()
        result = net(torch.randn(8, 4, generator=draw(10 * step + rank)))
        result = torch.cat(differentiable.all_gather(result)) if "negatives" in idioms else result
        loss = (losses := (result @ result.T).square().mean(1)).mean()
        if "logged" in idioms:
            dist.all_reduce(losses)
        loss.backward()
        if "bucket" in idioms:
            bucket = summed(torch.cat([each.grad.flatten() for each in net.parameters()]), group) / 2
            for each, part in zip(net.parameters(), bucket.split([p.numel() for p in net.parameters()]), strict=True):
                each.grad.copy_(part.view_as(each))
        optimizer.step()
        if step == 1 and "federated" in idioms:
            net.load_state_dict({name: summed(each) / 2 for name, each in net.state_dict().items()})
        for each in net.parameters() if step == 1 and "overwritten" in idioms else ():
            dist.broadcast(each.data, 0, world)
    return net


def columns(rank, *idioms):
    """Each rank has some columns of one table."""
    torch.manual_seed(0)
    net = nn.Embedding(WORDS, 2)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        own = net(torch.randint(WORDS, (8,), generator=draw(step)))
        if "torch's" in idioms:
            whole = torch.cat(differentiable.all_gather(own), 1)
        else:
            whole = GatherFrom.apply(own, dist.group.WORLD)
        (whole - torch.arange(4)).square().mean().backward()
        optimizer.step()
    return net


def stages(rank, *idioms):
    """The stages have the same names, shapes and starting weights."""
    torch.manual_seed(0)
    net, (stage, replica) = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), divmod(rank, dist.get_world_size() // 2)
    other = (rank + dist.get_world_size() // 2) % dist.get_world_size()
    optimizer, group = torch.optim.SGD(net.parameters(), 0.1), idioms[-1] if "averaged" in idioms else None
    for step in range(STEPS):
        optimizer.zero_grad()
        values = torch.randn(8, 4, generator=draw(10 * step + replica))
        if stage:
            dist.recv(values, other)
            net(values.requires_grad_()).square().mean().backward()
            dist.send(values.grad, other)
        else:
            dist.send((result := net(values)).detach(), other)
            dist.recv(gradient := torch.empty_like(result), other)
            result.backward(gradient)
        for each in net.parameters() if group else ():
            dist.all_reduce(each.grad.div_(2), group=group)
        optimizer.step()
    return net


@pytest.fixture
def watched(rank, tmp_path):
    runs = itertools.count()

    def watched(train, *idioms, **options):
        plain = [each.tolist() for each in train(rank, *idioms, **options).parameters()]
        with rig.watch(out=tmp_path / str(next(runs))) as watch:
            net = train(rank, *idioms, **options)
        assert [each.tolist() for each in net.parameters()] == plain
        return watch.report

    return watched


def expect(watched, train, cases, **options):
    """`cases` has the idioms, and the first root cause or None."""
    wrong = []
    for *idioms, first in cases:
        report = watched(train, *idioms, **options)
        if roots(report)[:1] != [first] * bool(first) or not (first or report.checks["step"].status == "passed"):
            wrong.append(f"{idioms}: expected {first}\n{report}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.distributed(device="cpu")
def test_tensor_parallel_layers(watched):
    cases = [
        ("one seed", "gathered scores", None),
        ("reentrant", None),
        ("in place", "checkpoint", None),
        ("detached", None),
        ("own batches", ("error", "data.inputs-differ", None)),
        ("rates differ", ("error", "step.hyperparameters-differ", "blocks.0.up.weight")),
        ("seeded apart", (*DIVERGED, "mix.weight")),
        ("local clip", ("error", "step.shards-scaled-unequally", "words.weight")),
    ]
    expect(watched, megatron, cases)
    expect(watched, columns, [(None,), ("torch's", None)])


@pytest.mark.distributed(device="cpu")
def test_tables_behind_an_all_to_all(watched):
    wrong = "reduction.not-the-transpose"
    cases = [
        ("seeded apart", None),
        ("functional", None),
        ("outside the graph", None),
        ("swapped", ("error", wrong, "bags.0.weight")),
        ("one negated", ("error", wrong, "bags.1.weight")),
        ("one not stepped", ("warning", "step.not-optimized", "bags.1.weight")),
    ]
    expect(watched, tables, cases)
    report = watched(tables, "no wrapper", "seeded apart")
    assert {each.tensor for each in report.findings} == {"top.weight", "top.bias"}
    assert "DDP" not in report.findings[0].fix + report.findings[0].message


@pytest.mark.distributed(device="cpu")
def test_copies_and_stages(watched):
    apart = (*APART, "0.weight")
    cases = [
        ("seeded apart", "logged", apart),
        ("negatives", apart),
        ("bucket", None),
        ("bucket", "seeded apart", (*DIVERGED, "0.weight")),
        ("federated", None),
        ("overwritten", apart),
    ]
    expect(watched, copies, cases)
    expect(watched, stages, [(None,)])


@pytest.mark.distributed(device="cpu", world_size=4)
def test_copies_are_compared_within_their_groups(watched):
    near, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    cases = [
        ("averaged", "sequence", None),
        ("averaged", "one forgotten", (*APART, "words.weight")),
        ("ddp", "sequence", "terms not summed", (*DIVERGED, "blocks.0.bias")),
        ("averaged", "one batch", ("error", "data.same-samples", None)),
    ]
    expect(watched, megatron, cases, tensor=near, data=across)
    expect(watched, copies, [("bucket", None)], group=near)
    expect(watched, stages, [("averaged", near, None), ((*APART, "0.weight"),)])
