"""Saves and resumes with `torch.distributed.checkpoint` and ZeroRedundancyOptimizer, for real on CPU ranks."""

import copy
import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rig
from rig.hooks.device_meter import DeviceMeter
from rig.rank import session
from tests.hooks.test_dtensor import mesh_of
from tests.toys import roots

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SAVE, RESUME = "step.lost-on-save", "step.lost-on-resume"


def build(kind, seed, reverse=False):
    from torch.distributed import fsdp
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    if kind == "FSDP1":
        model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        model.set_state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
    elif kind == "FSDP2":
        fsdp.fully_shard(model, mesh=mesh_of(shard=2))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if kind == "ZeRO":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    layers = [*model.parameters()]
    return model, torch.optim.Adam(layers[2:] + layers[:2] if reverse else layers, 0.01)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        inputs = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
        model(inputs).square().mean().backward()
        optimizer.step()
    return [getattr(each, "_local_tensor", each).tolist() for each in model.parameters()]


def state_of(model, optimizer, idioms):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, state = get_state_dict(model, optimizer)
    if "local" in idioms:
        weights = {key: each.to_local() for key, each in weights.items()}
    return {"model": weights, "adam": optimizer.state_dict() if "by position" in idioms else state}


def save(folder, kind, *idioms):
    import torch.distributed.checkpoint as dcp

    model, optimizer = build(kind, 0)
    early = optimizer.state_dict()
    train(model, optimizer, range(0 if "untrained" in idioms else 2))
    optimizer.param_groups[0]["lr"] = 0.005
    state = state_of(model, optimizer, idioms) | ({"adam": early} if "early dict" in idioms else {})
    dcp.async_save(state, checkpoint_id=folder).result() if "async" in idioms else dcp.save(state, checkpoint_id=folder)


def resume(folder, kind, *idioms):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict, set_state_dict

    gc.collect()
    model, optimizer = build(kind, 1, "reversed" in idioms)
    if "gradients" in idioms:
        model(torch.ones(1, 4) * dist.get_rank()).sum().backward()
    state = state_of(model, optimizer, idioms)
    state = copy.deepcopy(state) if "copies" in idioms else state
    asked = {"model": state["model"]} if "weights only" in idioms else state
    if "other key" in idioms:
        asked = {"net": state["model"]}
    dcp.load(asked, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load="other key" in idioms))
    if "fine-tune" in idioms:
        set_model_state_dict(model, state["model"])
        nn.init.zeros_(model[2].weight)
    elif "by position" in idioms:
        optimizer.load_state_dict(state["adam"])
    elif "never set" not in idioms:
        options = StateDictOptions(strict=False)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["adam"], options=options
        )
    if "initialised again" in idioms:
        model[2].reset_parameters()
    return train(model, optimizer, range(2, 4))


@pytest.fixture
def folder(tmp_path):
    folders = [tmp_path]
    dist.broadcast_object_list(folders)
    return folders[0] / "checkpoint"


@pytest.fixture
def watched(tmp_path):
    runs = itertools.count()

    def watched(function, *case):
        plain = function(*case)
        gc.collect()
        with rig.watch(out=tmp_path / str(next(runs))) as watch:
            assert function(*case) == plain
        return watch.report

    return watched


def both(folder, kind, *idioms, into=None):
    save(folder, kind, *idioms)
    return resume(folder, into or kind, *idioms)


def assert_passes(report, *case):
    assert (report.verdict, report.findings, report.checks["step"].skipped) == ("pass", [], []), (case, str(report))


@pytest.mark.distributed(device="cpu")
def test_a_checkpoint_comes_back_in_any_layout(watched, folder, monkeypatch):
    for source, target, *idioms in [
        ("FSDP2", "DDP", "async"),
        ("DDP", "FSDP2", "untrained"),
        ("FSDP1", "FSDP1"),
        ("FSDP2", "FSDP2", "copies"),
    ]:
        with monkeypatch.context() as patch:
            if "copies" in idioms:  # as on a GPU
                patch.setattr(session, "Meter", DeviceMeter)
            report = watched(lambda: both(folder, source, *idioms, into=target))  # noqa: B023
        assert_passes(report, source, target)
        assert report.run.steps == (2 if "untrained" in idioms else 4)
    assert watched(resume, folder, "FSDP2", "weights only", "fine-tune").findings == []


@pytest.mark.distributed(device="cpu")
def test_an_export_is_no_resume(watched, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def export():
        model, optimizer = build("DDP", 0)
        train(model, optimizer, range(2))
        dcp.save(state_of(model, optimizer, ()), checkpoint_id=folder)
        train(model, optimizer, range(2, 4))
        if dist.get_rank() == 0:
            dcp_to_torch_save(folder, folder.with_suffix(".pt"))
        return train(model, optimizer, range(4, 6))

    assert_passes(watched(export))


@pytest.mark.distributed(device="cpu")
def test_a_later_run_that_restores_only_a_part(watched, folder):
    save(folder, "FSDP2")
    for idioms, severity, name, says in [
        (["gradients"], "warning", "0.weight", "reads only the keys"),
        (["weights only"], "warning", "0.weight", "starts empty"),
        (["copies", "never set"], "error", "0.weight", "read into copies"),
        (["never set"], "warning", None, "learning rate of 0.005"),
        (["other key", "never set"], "error", "0.weight", "under the key model.0.weight"),
        (["initialised again"], "warning", "2.weight", "overwritten"),
    ]:
        report = watched(resume, folder, "FSDP2", *idioms)
        assert roots(report)[:1] == [(severity, RESUME, name)], (idioms, str(report))
        assert says in report.findings[0].message, idioms


@pytest.mark.distributed(device="cpu")
def test_a_checkpoint_that_loses_a_part(watched, folder):
    for function, case, root in [
        (both, ("FSDP2", "local", "never set"), ("error", SAVE, "0.weight")),
        (save, ("DDP", "early dict"), ("error", SAVE, "0.weight")),
        (both, ("DDP", "by position", "reversed"), ("error", RESUME, "2.weight")),
    ]:
        report = watched(function, folder, *case)
        assert roots(report)[:1] == [root], (case, str(report))


def with_torch_save(kind, *idioms):
    model, optimizer = build(kind, 0)
    for step in range(2):
        train(model, optimizer, [step])
        if kind == "ZeRO" and not ("consolidated once" in idioms and step):
            optimizer.consolidate_state_dict()
    source = optimizer.optim if "inner" in idioms else optimizer
    saved = [None, None]
    if dist.get_rank() == 0:
        saved = [model.module.state_dict() if kind == "ZeRO" else None, source.state_dict()]
    dist.broadcast_object_list(saved)
    del model, optimizer, source
    gc.collect()
    model, optimizer = build(kind, 1)
    if kind == "ZeRO":
        (model if "prefix" in idioms else model.module).load_state_dict(saved[0], strict=False)
    if "no state" not in idioms and not ("on rank 0" in idioms and dist.get_rank()):
        (optimizer.optim if "inner" in idioms else optimizer).load_state_dict(saved[1])
    return train(model, optimizer, range(2, 4))


@pytest.mark.distributed(device="cpu")
def test_state_that_each_rank_has_a_part_of(watched):
    assert_passes(watched(with_torch_save, "ZeRO"))
    for case, root in [
        (("ZeRO", "consolidated once"), ("error", SAVE, "2.weight")),
        (("ZeRO", "no state"), ("warning", RESUME, "0.weight")),
        (("ZeRO", "on rank 0"), ("warning", RESUME, "2.weight")),
        (("ZeRO", "inner"), ("error", RESUME, "2.weight")),
        (("ZeRO", "prefix"), ("error", RESUME, "0.weight")),
        (("FSDP1",), ("error", RESUME, "0.weight")),
    ]:
        report = watched(with_torch_save, *case)
        assert root in roots(report), (case, str(report))
