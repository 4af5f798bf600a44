"""The parity family on built journals: a scenario against its references, and a script against its one-rank run."""

import pytest

from rig.store.events import BeforeUpdate, Fed, Gradient, Reduced
from rig.store.measurements import Compared, Difference
from rig.store.parity import Mismatch
from rig.store.report import ModuleErrors
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import BIAS, TABLE, WEIGHT, ddp, dp, single
from tests.checks.test_data import same_batches
from tests.checks.test_reduction import scaled


def off(run, reference, faulty=True, step=1, **fields):
    """The error is just above its threshold, or in the near miss exactly at it."""
    return run.change(Difference, reference, step=step, **{"error": 1.01e-4 if faulty else 1e-4, **fields})


@pair(Found("parity.replay-differs", WEIGHT, 1, [0, 1, 2]))
def test_the_shard_replay_differs(faulty):
    return off(dp(replicas=3), "shard replay", faulty)


@pair(Found("parity.replay-differs", WEIGHT, 1, says="row 7"))
def test_a_lost_row_counts_however_small_the_error(faulty):
    return off(ddp(), "shard replay", False, lost_rows=[7] * faulty)


@pair(
    Found("parity.replay-differs", TABLE, 1, [0, 1], remedy="With a communication hook", says="summed, not averaged"),
    leads_to=["reduction.not-the-mean"],
    otherwise=[Found("reduction.not-the-mean", TABLE, severity="warning", remedy="By hand or in a communication hook")],
)
def test_the_replay_confirms_a_warning_about_a_hook(faulty):
    run = scaled(ddp(), 2).change(Reduced, by="a communication hook").change(Compared, hooked=True)
    return off(run, "shard replay", faulty, tensor=TABLE, scale=2.0)


@pair(Found("parity.global-batch-differs", WEIGHT, 1, [0, 1]))
def test_the_global_batch_differs(faulty):
    return off(ddp(), "global batch", faulty)


@pair(Found("parity.global-batch-differs", WEIGHT, 1, remedy="If the loss is a sum"))
def test_a_summed_loss_gives_one_over_the_world_size(faulty):
    return off(ddp(ranks=4), "global batch", faulty, scale=0.25)


@pytest.mark.parametrize(
    ("build", "kind", "factor", "remedy"),
    [
        (ddp, "scaled", 2.0, "If it is too large by the world size"),
        (ddp, "scaled", 0.5, "If the loss is a sum"),
        (ddp, "scaled", 1.5, "If it has another factor"),
        (ddp, "activation", 0.5, "If an output differs"),
        (ddp, "objective", None, None),  # a script's fix for it names another code
        (dp, "scaled", 2.0, None),  # there is no reduction across ranks to mend
    ],
)
def test_the_first_wrong_module_and_its_factor_choose_the_fix(build, kind, factor, remedy):
    table = [ModuleErrors(name="head", first_wrong=True)]
    mismatch = Mismatch(kind=kind, step=1, module="head", factors=factor and (factor, factor))
    run = off(build(), "global batch", scale=factor)
    report = run.change(Compared, "global batch", step=1, mismatch=mismatch, modules=table).judge()
    expect(report, Found("parity.global-batch-differs", WEIGHT, 1, remedy=remedy, says="The first wrong"))
    assert report.modules == table


@pair(Found("parity.wrong-shards", WEIGHT, 1, [0, 1]), otherwise=[Found("parity.global-batch-differs", WEIGHT)])
def test_the_shards_drop_samples(faulty):
    return off(ddp(), "global batch").change(Compared, "global batch", sharding="dropped" if faulty else None)


@pair(
    Found("parity.wrong-shards", WEIGHT),
    leads_to=["data.same-samples"],
    otherwise=[Found("data.same-samples", severity="error")],
)
def test_repeated_samples_explain_the_equal_batches(faulty):
    return off(same_batches(ddp()), "global batch", faulty).change(Compared, "global batch", sharding="repeated")


@pair(Found("parity.wrong-kernel", WEIGHT, 1, [0]))
def test_a_kernel_differs_from_plain_indexing(faulty):
    return off(single(), "exact twin", faulty)


@pair(Found("parity.saturated-sum", WEIGHT, 1, says="33 terms"), otherwise=[Found("parity.wrong-kernel", WEIGHT)])
def test_a_half_precision_sum_of_more_than_32_terms(faulty):
    return off(single(), "exact twin", dtype="bfloat16", terms=33 if faulty else 32, rows=[3], worst=(16.0, 33.0))


@pair(Found("parity.saturated-sum", WEIGHT), otherwise=[Found("parity.wrong-kernel", WEIGHT)])
def test_a_long_sum_does_not_saturate_in_fp32(faulty):
    return off(single(), "exact twin", dtype="float16" if faulty else "float32", terms=5000)


@pair(Found("parity.update-differs", WEIGHT, 1, [0, 1]))
def test_the_optimizer_replay_differs(faulty):
    return off(ddp(), "optimizer replay", faulty)


def test_later_differences_follow_from_the_first():
    report = off(off(ddp(), "shard replay"), "global batch", step=2).judge()
    expect(report, Found("parity.replay-differs", WEIGHT, 1), leads_to=["parity.global-batch-differs"])


def stale(step):
    return ddp().change(Gradient, BIAS, step=step, stale=True)


@pytest.mark.parametrize("step", [0, 1])
def test_a_difference_follows_from_an_error_that_came_no_later(step):
    report = off(stale(step), "shard replay").judge()
    expect(report, Found("gradient.stale", BIAS), leads_to=["parity.replay-differs"])


def test_a_difference_does_not_follow_from_a_later_error():
    report = off(stale(2), "shard replay").judge()
    expect(report, Found("parity.replay-differs", WEIGHT), Found("gradient.stale", BIAS))


def test_a_difference_does_not_follow_from_a_warning():
    report = off(ddp().change(Gradient, TABLE, layout="dense"), "shard replay").judge()
    expect(report, Found("parity.replay-differs", WEIGHT), Found("gradient.turned-dense", TABLE))


def test_a_wrong_kernel_follows_from_nothing():
    report = off(stale(0), "exact twin").judge()
    expect(report, Found("gradient.stale", BIAS), Found("parity.wrong-kernel", WEIGHT))


def test_parity_does_not_pass_without_a_comparison_of_gradients():
    run = ddp().drop(Compared, name="shard replay").drop(Compared, name="global batch")
    assert run.judge().checks["parity"].status == "not_checked"


def script(factor=2, step=1, name=TABLE, **plan):
    """A script, as earlier releases stored it, whose ranks get `factor` times the gradient of its one-rank run."""
    run = ddp(script=True, parity=True, **plan)
    for gradient in run.find(Gradient, name, step=step):
        gradient.sketch = [factor * number for number in gradient.sketch]
    return run


@pair(Found("parity.one-rank-differs", TABLE, 1, [0, 1], "warning"), leads_to=["parity.one-rank-differs"])
def test_the_gradient_differs_from_that_of_one_rank(faulty):
    return script(1.01 if faulty else 1.0005, name=None)


@pair(Found("parity.one-rank-differs", TABLE, 1, [0, 1], "warning"))
def test_autocast_widens_the_tolerance(faulty):
    return script(1.05).change(Fed, autocast=None if faulty else "bfloat16")


def test_a_difference_from_one_rank_follows_from_a_wrong_reduction():
    report = scaled(script(), 2).judge()
    expect(report, Found("reduction.not-the-mean", TABLE), leads_to=["parity.one-rank-differs"])


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        (Fed, {"random": True}, "random numbers"),
        (Fed, {"batch_statistics": True}, "batch statistics"),
        (Fed, {"ids": 5}, "same samples"),
        (BeforeUpdate, {"sketch": [1.0] * 5}, "start from different"),
    ],
)
def test_runs_that_cannot_be_compared_give_no_verdict(kind, fields, reason):
    report = script().change(kind, **fields).judge()
    expect(report, Found("run.not-checked", says=reason))


def test_the_comparison_stops_when_the_weights_have_drifted_apart():
    report = script(step=2).change(BeforeUpdate, step=2, sketch=[1.0] * 5).judge()
    expect(report)
    assert (report.checks["parity"].status, "step 2 and later" in skipped(report, "parity")) == ("passed", True)


@pair(Found("run.not-checked"))
def test_the_one_rank_run_crashed(faulty):
    run = script(1)
    if faulty:
        run.reference.crash("out of memory", step=3)
    return run
