"""Today's torch has neither empty-bag bug. With each put back, its scenario must fail and ordinary data must not."""

import pytest
import torch
from torch import nn
from torch.optim import SparseAdam

import rig
from rig.workloads.dlrm import Dlrm
from rig.workloads.empty_bags import EmptyBags
from rig.workloads.skipgram import SkipGram


class OldSparseAdam(SparseAdam):
    def step(self):
        if any(weight.grad._nnz() == 0 for group in self.param_groups for weight in group["params"]):
            raise RuntimeError("SparseAdam cannot reshape a gradient with no entries")
        return super().step()


class OldBackward(torch.autograd.Function):
    """CUDA's kernel was launched with a grid sized by the number of ids, and a grid cannot be empty."""

    @staticmethod
    def forward(ctx, pooled, ids):
        ctx.ids = ids
        return pooled.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.ids == 0:
            raise RuntimeError("CUDA error: invalid configuration argument")
        return gradient, None


class WithOldSparseAdam:
    def optimizers(self, model):
        sparse, dense = super().optimizers(model)
        return [OldSparseAdam(sparse.param_groups), dense]


class WithOldBackward:
    def model(self):
        model = super().model()
        for module in model.modules():
            if isinstance(module, nn.EmbeddingBag):
                module.register_forward_hook(lambda _, inputs, pooled: OldBackward.apply(pooled, len(inputs[0])))
        return model


def with_bug(bug, workload):
    return type(workload.__name__, (bug, workload), {})()


@pytest.mark.parametrize(
    ("scenario", "workload", "bug", "step", "ranks", "error"),
    [
        # The reduced gradient has entries until every rank's bags are empty.
        ("empty_bags", EmptyBags, WithOldSparseAdam, 2, {0, 1}, "no entries"),
        ("empty_bags", EmptyBags, WithOldBackward, 1, {1}, "invalid configuration argument"),
        ("skipgram_empty_bag", SkipGram, WithOldBackward, 0, {0, 1}, "invalid configuration argument"),
    ],
)
def test_the_scenario_fails_with_the_old_bug(scenario, workload, bug, step, ranks, error, tmp_path):
    report = rig.run(with_bug(bug, workload), scenario=scenario, out=tmp_path / "out")
    assert (report.verdict, report.exit_code) == ("fail", 1)
    cause = next(finding for finding in report.findings if finding.severity == "error")
    assert (cause.code, cause.step) == ("run.crash", step)
    assert cause.ranks[0] in ranks
    assert error in cause.message


@pytest.mark.parametrize("bug", [WithOldSparseAdam, WithOldBackward])
def test_the_old_bug_is_silent_without_empty_bags(bug, tmp_path):
    report = rig.run(with_bug(bug, Dlrm), scenario="dlrm_ddp", out=tmp_path / "out")
    assert report.verdict == "pass", report.findings
