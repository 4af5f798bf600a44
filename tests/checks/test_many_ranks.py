"""Half-precision reductions over more ranks than rounding can be bounded for."""

import random

import pytest

from rig.checks.judge import Judgement
from rig.journal.events import Finished, Phase, Reduced, Reduction
from rig.journal.folder import RunFolder
from rig.journal.reader import Step
from rig.journal.records import Plan
from tests.checks.stored import ending, judged


@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 58), ("bfloat16", 1024), ("float16", 512)])
@pytest.mark.parametrize("power", [0, 1, -1])
def test_a_factor_of_the_world_size_is_found(dtype, ranks, power, tmp_path):
    draw = random.Random(ranks)
    local = [[draw.gauss(0, 1) for _ in range(4)] for _ in range(ranks)]
    reduced = [sum(column) / ranks * ranks**power * draw.gauss(1, 0.02) for column in zip(*local, strict=True)]
    reduced.append(ranks ** (power - 0.5))
    gradients = [Reduction(name="weight", local=[*own, 1.0], reduced=reduced, dtype=dtype) for own in local]
    events = {rank: [Reduced(by="DDP", index=1, gradients=[each])] for rank, each in enumerate(gradients)}
    plan = Plan(run_id="", name="", ranks=ranks, strategy="ddp", world_size=ranks, device="cpu")
    judgement = Judgement(plan, RunFolder(tmp_path))
    judgement.see([Step(0, events, frozenset(events))])
    assert [each.code for each in judgement.log.raw_findings] == ["reduction.not-the-mean"] * bool(power)
    assert [each.reason for each in judgement.log.skipped["reduction"]] == [
        f"{dtype} cannot sum {ranks} ranks' gradients reliably"
    ]


@pytest.mark.parametrize("steps", [1, 12])
def test_a_reduction_that_one_rank_did_not_record_is_named(steps, tmp_path):
    lone = Reduced(by="DDP", index=1, gradients=[Reduction(name="weight", local=[1.0] * 5, reduced=[2.0] * 5)])
    rest = [*(Phase(name="backward", step=step) for step in range(steps)), Finished(step=steps - 1)]
    report = judged(tmp_path, [[lone, *rest], rest], [ending(), ending()])
    assert [each.what for each in report.checks["reduction"].skipped][:1] == ["some reductions of weight"]
