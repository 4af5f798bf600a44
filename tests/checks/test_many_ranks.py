"""Half-precision reductions over more ranks than rounding can be bounded for."""

import random

import pytest

from rig.store.events import Finished, Phase, Reduced, Reduction
from tests.checks.stored import ending, judged


@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 58), ("bfloat16", 1024), ("float16", 512)])
@pytest.mark.parametrize("power", [0, 1, -1])
def test_a_factor_of_the_world_size_is_found(dtype, ranks, power, tmp_path):
    draw = random.Random(ranks)
    local = [[draw.gauss(0, 1) for _ in range(4)] for _ in range(ranks)]
    reduced = [sum(column) / ranks * ranks**power * draw.gauss(1, 0.02) for column in zip(*local, strict=True)]
    reduced.append(ranks ** (power - 0.5))
    gradients = [Reduction(name="weight", local=[*own, 1.0], reduced=reduced, dtype=dtype) for own in local]
    journals = [[Reduced(by="DDP", index=1, gradients=[each]), Finished()] for each in gradients]
    report = judged(tmp_path, journals, [ending()] * ranks)
    found = [each.code for each in report.findings if each.code.startswith("reduction.")]
    assert found == ["reduction.not-the-mean"] * bool(power)
    reasons = [each.reason for each in report.checks["reduction"].skipped]
    assert reasons == [f"{dtype} cannot sum {ranks} ranks' gradients reliably"]


@pytest.mark.parametrize("steps", [1, 12])
def test_a_reduction_that_one_rank_did_not_record_is_named(steps, tmp_path):
    lone = Reduced(by="DDP", index=1, gradients=[Reduction(name="weight", local=[1.0] * 5, reduced=[2.0] * 5)])
    rest = [*(Phase(name="backward", step=step) for step in range(steps)), Finished(step=steps - 1)]
    report = judged(tmp_path, [[lone, *rest], rest], [ending(), ending()])
    assert [each.what for each in report.checks["reduction"].skipped][:1] == ["some reductions of weight"]
