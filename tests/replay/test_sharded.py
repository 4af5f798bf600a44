"""Parity and resume under the strategies that shard. tests/workloads/test_scenarios.py has the plain cases."""

import sys
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import rig
from rig.errors import UsageError
from rig.replay.pieces import CannotJoin, Piece, join
from rig.sparse.boxes import Box
from rig.training import fsdp, torchrec
from rig.workloads.dlrm_torchrec import DlrmTorchrec
from rig.workloads.two_tasks import TwoTasks
from tests.toys import Net, Toy, roots

FSDP = {"strategy": "fsdp", "device": "cpu", "steps": 2}
TORCHREC = FSDP | {"strategy": "torchrec"}
needs_torchrec = pytest.mark.skipif(not find_spec("torchrec"), reason="TorchRec is not installed")


def by_name(workload):
    """An instance would import TorchRec into this process."""
    return {"_target_": f"{workload.__module__}.{workload.__name__}"}


def rows(whole, start, stop):
    return {"table": Piece(Box.at(whole.shape, (start, 0), (stop - start, whole.shape[1])), whole[start:stop])}


def test_uneven_empty_and_repeated_shards_are_joined():
    whole = torch.arange(10.0).view(5, 2)
    pieces = [rows(whole, 5, 5), rows(whole, 3, 5), rows(whole, 0, 3), rows(whole, 0, 3)]
    assert torch.equal(join(pieces)["table"], whole)
    with pytest.raises(CannotJoin, match="only some ranks"):
        join(pieces[:2])
    with pytest.raises(CannotJoin, match="disagree"):
        join([*pieces, rows(whole + 1, 3, 5)])


class Elaborate(TwoTasks):
    """Tied and frozen weights, batch statistics, a schedule, accumulation and clipping."""

    save, load = rig.Workload.save, rig.Workload.load

    def model(self):
        model = super().model()
        model.blocks[0] = nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16))
        model.heads[1].weight = model.heads[0].weight
        model.words.requires_grad_(False)
        return model

    def schedulers(self, optimizers):
        return torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5)

    def train_step(self, model, optimizers, batch):
        optimizers[0].zero_grad()
        for last in False, True:
            model.set_requires_gradient_sync(last)
            (loss := self.loss(model, batch) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01).full_tensor()
        optimizers[0].step()
        return loss


def test_an_elaborate_step_passes_on_uneven_shards(run):
    report = run(Elaborate(), **FSDP, world_size=3, resume=1)
    assert (report.verdict, roots(report), report.checks["parity"].status) == ("pass", [], "passed"), str(report)


class NormalisedByShard(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            gradient = parameter.grad.to_local()
            parameter.to_local().sub_(0.01 * gradient / (gradient.norm() + 1e-6))


class UpdateDependsOnSharding(TwoTasks):
    def optimizers(self, model):
        return NormalisedByShard(model.parameters())


def test_an_update_that_depends_on_the_sharding_is_named(run):
    assert roots(run(UpdateDependsOnSharding(), **FSDP)) == [("error", "parity.update-differs", "words.weight")]


class Combined(DlrmTorchrec):
    """TorchRec's own idioms: row-wise Adagrad in backward, and one optimizer with a schedule for everything."""

    save, load = rig.Workload.save, rig.Workload.load

    def model(self):
        from torch.distributed.optim import _apply_optimizer_in_backward
        from torchrec.optim import RowWiseAdagrad

        model = super().model()
        _apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": 0.05})
        return model

    def wrap(self, model):
        return rig.Workload.wrap(self, model, sharding={"t1": "row_wise"})

    def optimizers(self, model):
        from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

        dense = {name: each for name, each in model.named_parameters() if not torchrec.is_fused(each)}
        return CombinedOptimizer([model.tables.fused_optimizer, KeyedOptimizerWrapper(dense, torch.optim.Adam)])

    def schedulers(self, optimizers):
        return torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5)


@needs_torchrec
def test_torchrecs_own_optimizers_pass(run):
    report = run(by_name(Combined), **TORCHREC, resume=1)
    assert (report.verdict, roots(report), report.checks["parity"].skipped) == ("pass", [], []), str(report)


class SummedAndForgetful(DlrmTorchrec):
    def wrap(self, model):
        from torchrec.distributed.comm_ops import set_gradient_division

        set_gradient_division(False)
        return super().wrap(model)

    def save(self, model, optimizers, schedulers, folder):
        torch.save([each.state_dict() for each in (model, *optimizers)], folder / str(torch.distributed.get_rank()))

    def load(self, model, optimizers, schedulers, folder):
        states = torch.load(folder / str(torch.distributed.get_rank()), weights_only=False)
        for each, state in zip((model, *optimizers), states, strict=True):
            each.load_state_dict(state)


@needs_torchrec
def test_a_fused_tables_wrong_update_and_lost_state_are_named(run):
    report = run(by_name(SummedAndForgetful), **TORCHREC, resume=1)
    for code in "parity.update-differs", "step.lost-on-resume":
        named = {each.tensor for each in report.findings if each.code == code and "momentum1" in each.message}
        assert named == {f"tables.embedding_bags.t{number}.weight" for number in range(3)}, str(report)


@pytest.mark.parametrize(
    ("workload", "keys", "message"),
    [
        (Toy(), FSDP, "table.weight has sparse gradients"),
        (Elaborate(), FSDP | {"resume": 1, "resume_world_size": 1}, "own `save` and `load`"),
        pytest.param(Toy(), TORCHREC, "no submodule that TorchRec shards", marks=needs_torchrec),
    ],
)
def test_a_workload_that_does_not_fit_is_refused_before_any_rank_starts(run, workload, keys, message):
    with pytest.raises(UsageError, match=message):
        run(workload, **keys)


def test_fsdp_refuses_a_scalar_and_a_unit_outside_the_model():
    with pytest.raises(UsageError, match="a Linear that is outside it"):
        fsdp.validate(Net(sparse=False), (), {"units": [nn.Linear(1, 1)]})
    with pytest.raises(UsageError, match="scale is a scalar"):
        fsdp.validate(nn.ParameterDict({"scale": torch.tensor(1.0)}), (), {})


def test_a_missing_torchrec_is_wrong_usage(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrec", None)
    with pytest.raises(UsageError, match="TorchRec does not import"):
        DlrmTorchrec()
