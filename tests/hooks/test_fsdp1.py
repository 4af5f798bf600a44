"""`FullyShardedDataParallel`, trained for real on CPU ranks."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rig
from rig.hooks.adapters import CLAIMS
from rig.hooks.model_tensors import ModelTensors
from tests.toys import roots

STEPS = 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(11, 5), nn.LayerNorm(5), nn.Linear(5, 11)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2))
        self.head.weight = self.table.weight

    def forward(self, ids, order=(0, 1)):
        values = self.table(ids)
        for index in order:
            values = self.blocks[index](values)
        return nn.functional.cross_entropy(self.head(self.norm(values)), ids.flip(0))


def wrap(net, strategy="FULL_SHARD", **options):
    from torch.distributed import fsdp

    return fsdp.FullyShardedDataParallel(
        net,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Sequential]),
        device_id=torch.device("cpu"),
        **options,
    )


def train(rank, *idioms, seed=0, **options):
    from torch.distributed import fsdp
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.manual_seed(seed)
    net = Net()
    if "pretrained" in idioms:
        net.load_state_dict(Net().state_dict())
    if "frozen" in idioms:
        net.norm.bias.requires_grad_(False)
    if "bf16" in idioms:
        options["mixed_precision"] = fsdp.MixedPrecision(param_dtype=torch.bfloat16)
    early = torch.optim.AdamW(net.parameters(), 0.01) if "early optimizer" in idioms else None
    model = wrap(net, ignored_modules=[net.norm] if "ignored" in idioms else None, **options)
    optimizer = early or torch.optim.AdamW(model.parameters(), 0.01)
    scaler = ShardedGradScaler("cpu", init_scale=64, enabled=bool({"scaler", "still scaled"} & {*idioms}))
    passes = 2 if {"no_sync", "accumulate"} & {*idioms} else 1
    for step in range(STEPS):
        if "never zeroed" not in idioms:
            optimizer.zero_grad(set_to_none="zeros" not in idioms)
        for turn in range(passes):
            ids = torch.randint(11, (8,), generator=torch.Generator().manual_seed(100 * step + 10 * turn + rank))
            with model.no_sync() if "no_sync" in idioms and not turn else contextlib.nullcontext():
                scaler.scale(model(ids, (rank,) if "branches" in idioms else (0, 1))).backward()
        for parameter in net.norm.parameters() if "ignored" in idioms else ():
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        if "still scaled" not in idioms:
            scaler.unscale_(optimizer)
        if "local clip" in idioms:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        else:
            model.clip_grad_norm_(0.01)
        scaler.step(optimizer)
        scaler.update()
        if "state dicts" in idioms and step == 1:
            with model.summon_full_params(model, with_grads=options.get("use_orig_params", False)):
                nn.functional.linear(torch.ones(5), net.head.weight)
            weights, state = model.state_dict(), model.optim_state_dict(model, optimizer)
            model.load_state_dict(weights)
            optimizer.load_state_dict(model.optim_state_dict_to_load(model, optimizer, state))
    return [each.tolist() for each in model.parameters()]


@pytest.fixture
def watched(rank, tmp_path):
    runs = itertools.count()

    def watched(*idioms, **options):
        plain = train(rank, *idioms, **options)
        with rig.watch(out=tmp_path / str(next(runs))) as watch:
            assert train(rank, *idioms, **options) == plain
        return watch.report

    return watched


def assert_checked(report, *case):
    assert (report.verdict, report.findings) == ("pass", []), case
    assert report.checks["reduction"].compared >= 7 * STEPS, case
    assert [each for family in ("step", "gradient", "reduction") for each in report.checks[family].skipped] == [], case


@pytest.mark.distributed(device="cpu")
@pytest.mark.parametrize("original", [False, True])
def test_two_ranks(original, watched):
    for strategy, *idioms in [
        ("FULL_SHARD", "pretrained", "accumulate", "state dicts", "frozen" * original),
        ("FULL_SHARD", "no_sync", "bf16", "zeros"),
        ("SHARD_GRAD_OP", "no_sync", "scaler"),
        ("NO_SHARD", "accumulate", "local clip", "ignored"),
    ]:
        assert_checked(watched(*idioms, strategy=strategy, use_orig_params=original), strategy, idioms)
    for idiom, code in [
        ("local clip", "step.shards-scaled-unequally"),
        ("never zeroed", "gradient.stale"),
        ("branches", "reduction.different-parameters"),
        ("still scaled", "gradient.still-scaled") if original else ("early optimizer", "step.replaced-parameter"),
    ]:
        assert ("error", code) in {each[:2] for each in roots(watched(idiom, use_orig_params=original))}, idiom


@pytest.mark.distributed(device="cpu", world_size=4)
def test_hybrid_sharding(rank, watched):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_checked(watched("accumulate", strategy="HYBRID_SHARD", device_mesh=mesh))
    report = watched(strategy="_HYBRID_SHARD_ZERO2", device_mesh=mesh, use_orig_params=True, seed=rank // 2)
    assert roots(report)[0][:2] == ("error", "step.weights-differ")


@pytest.mark.distributed(device="cpu")
def test_each_member_has_its_name_and_its_values():
    for original, strategy in itertools.product((False, True), ("FULL_SHARD", "NO_SHARD")):
        torch.manual_seed(0)
        net = Net()
        whole = {name: each.detach().clone() for name, each in net.named_parameters()}
        model = wrap(net, strategy, use_orig_params=original)
        for context in (contextlib.nullcontext(), model.summon_full_params(model)):
            with context:
                found = {each.name: each for each in ModelTensors(CLAIMS).add(model)}
                assert (found.keys(), found["table.weight"].aliases) == (whole.keys(), ["head.weight"])
                for name, each in found.items():
                    assert torch.equal(each.shard.local(each.tensor), each.shard.box.take(whole[name]))
