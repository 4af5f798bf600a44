"""Runs of up to 1,024 ranks, on built journals."""

import random

import pytest

from rig.store.events import Gradient, Reduction
from tests.checks.pairs import Found, expect, skipped
from tests.checks.stored import BIAS, TABLE, ddp


def test_a_healthy_run_passes():
    report = ddp(ranks=1024, steps=2).judge()
    expect(report)
    assert {each.status for each in report.checks.values()} == {"passed"}
    assert report.checks["gradient"].compared == 1024 * 2 * 3


def test_one_rank_that_differs_is_named():
    report = ddp(ranks=1024, steps=2).change(Gradient, BIAS, rank=777, step=1, fingerprint="other").judge()
    expect(report, Found("step.gradients-differ", BIAS, 1, [777]))
    assert len(str(report)) < 3000


def test_one_crash_is_the_root_cause_of_all_lost_connections():
    others = [rank for rank in range(1024) if rank != 900]
    run = ddp(ranks=1024, steps=1).crash("out of memory", rank=900, step=0)
    report = run.crash("Connection closed by peer", rank=others, step=0, delay=0.2).judge()
    expect(report, Found("run.crash", None, 0, [900]), leads_to=["run.peer-lost"])
    assert [each.ranks for each in report.findings] == [[900], others]


@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 58), ("bfloat16", 1024), ("float16", 512)])
@pytest.mark.parametrize("power", [0, 1, -1])
def test_a_factor_of_the_world_size_is_found_where_rounding_has_no_bound(dtype, ranks, power):
    run, noise = ddp(ranks=ranks, steps=1), random.Random(ranks)
    mean = run.find(Reduction, TABLE, rank=0)[0].reduced
    reduced = [number * ranks**power * noise.gauss(1, 0.02) for number in mean]
    report = run.change(Reduction, TABLE, dtype=dtype, reduced=reduced).judge()
    expect(report, *[Found("reduction.not-the-mean", TABLE, 0)] * bool(power))
    assert f"{dtype} cannot sum {ranks} ranks' gradients reliably" in skipped(report, "reduction")
