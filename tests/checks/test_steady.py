"""Passing over the steps that repeat must give the very report that the checks give when they see every step."""

import copy
import random
from unittest import mock

import pytest

from rig.checks import evaluation, first_batches, noise
from rig.checks.evaluation import Evaluation
from rig.checks.follower import Follower
from rig.checks.judge import judge
from rig.checks.registry import BUILT_IN
from rig.store import events as e
from rig.store import writer
from tests.checks.packed import Job, comparable, digest, followed, long
from tests.checks.stored import BIAS, PARAMETERS, SHAPES, TABLE, WEIGHT, ddp, single, unwrapped

LATE, LATER = 18, range(18, 30)


@pytest.fixture(autouse=True)
def few_first_steps(monkeypatch):
    monkeypatch.setattr(first_batches, "_STEPS", 4)
    monkeypatch.setattr(noise, "_MOST_STARTS", 4)


def judged(run, path):
    """The report, and how many steps the checks did not see."""
    stored = Job(run, path).end()
    (quick := Evaluation(stored, BUILT_IN)).finish()
    with mock.patch.object(evaluation, "may_repeat", return_value=False):
        whole = judge(stored)
    assert comparable(judge(stored)) == comparable(whole)
    return whole, quick.repeated


def sharded():
    """Two ranks with half of each parameter, whose gradients are clipped."""
    run = long().drop(e.Wrapping)
    for rank in range(2):
        boxes = {name: (((rank, rank + 1),),) * len(shape) for name, shape in SHAPES.items()}
        sharding = e.Sharding(by="FSDP", ranks=(0, 1), replicas=(rank,), boxes=boxes)
        run.change(e.Inventory, rank=rank, shardings=[sharding]).change(e.Reduced, by="FSDP")
        for kind, name in ((e.BeforeUpdate, "swept"), (e.AfterUpdate, "weights"), (e.Gradient, "fingerprint")):
            for each in run.find(kind, rank=rank):
                setattr(each, name, digest(f"{rank} {getattr(each, name)}"))
        for step in range(30):
            reductions = run.find(e.Reduction, rank=rank, step=step)
            for each in reductions:
                each.reduced, each.reduced_part = [value / 2 for value in each.reduced], str(rank)
            clipped = [
                e.Reduction(name=r.name, local=r.reduced, reduced=[v / (step + 1) for v in r.reduced], size=4)
                for r in reductions
            ]
            run.add(e.Rescaled(gradients=clipped), rank=rank, step=step, after=e.Reduced)
    return run


def rarely_used(share=False):
    """After the first steps, a rank's shard of the table has a gradient, and changes, only at some steps."""
    run, draw = sharded(), random.Random(0)
    for rank in range(2):
        weights = run.find(e.AfterUpdate, TABLE, rank=rank, step=3)[0].weights
        for step in range(4, 30):
            where = {"rank": rank, "step": step}
            weights = digest(f"{rank} {step % 16} {step}") if share else weights
            run.change(e.BeforeUpdate, TABLE, swept=weights, share=step % 16 if share else None, **where)
            if draw.random() < 0.7:
                run.change(e.Gradient, TABLE, peak=0.0, fingerprint=digest("zeros"), **where)
                run.change(e.AfterUpdate, TABLE, weights=weights, **where)
            weights = run.find(e.AfterUpdate, TABLE, **where)[0].weights
    return run


RUNS = {
    "one process": lambda: long(single),
    "DDP": lambda: long(ddp, ranks=3),
    "by hand": lambda: long(unwrapped),
    "bfloat16": lambda: long().change(e.Reduction, dtype="bfloat16"),
    "too coarse to compare": lambda: long().change(e.Reduction, dtype="bfloat16", repeats=200),
    "sharded": sharded,
    "shards that are rarely used": rarely_used,
    "shares that are rarely used": lambda: rarely_used(share=True),
}


@pytest.mark.parametrize("build", RUNS.values(), ids=RUNS)
def test_most_steps_of_a_healthy_run_only_repeat(build, tmp_path):
    report, repeated = judged(build(), tmp_path)
    assert (report.verdict, report.findings) == ("pass", [])
    assert repeated >= 20


def test_a_schedule_and_a_data_loader_do_not_keep_steps_from_repeating(tmp_path):
    run = long().add(e.Pass(number=1, trains=True, dataset=0, view=0, size=60, sharded=True), after=e.Inspected)
    for step in range(30):
        run.change(e.Updating, step=step, groups=[{"lr": repr(0.1 / (step + 1)), "betas": f"({step / 40 + 0.1}, 0.9)"}])
        for rank in range(2):
            loaded = e.Loaded(number=1, size=1, indices=[2 * step + rank * (step != LATE)])
            run.add(loaded, *[e.Phase(name="backward")] * (step % 3), rank=rank, step=step)
    report, repeated = judged(run, tmp_path)
    assert [each.code for each in report.findings] == ["data.overlapping-shards"]
    assert repeated >= 20


def scaled(run, factor, **where):
    for each in run.find(e.Reduction, BIAS, **where):
        each.reduced = [factor * value for value in each.reduced]
    return run


def applied_again(run):
    earlier = run.find(e.Gradient, WEIGHT, step=LATE - 1)[0].fingerprint
    run.change(e.Gradient, WEIGHT, step=LATE, fingerprint=earlier)
    return run.change(e.BeforeUpdate, WEIGHT, step=LATE, again=True)


OTHER = digest("other")
FAULTS = {
    "step.weights-differ": lambda run: run.change(e.AfterUpdate, TABLE, rank=2, step=LATE, weights=OTHER),
    "step.gradients-differ": lambda run: run.change(e.Gradient, BIAS, rank=0, step=LATE, fingerprint=OTHER),
    "step.hyperparameters-differ": lambda run: run.change(
        e.Updating, rank=1, step=LATE, groups=[{"lr": "0.02", "eps": "1e-08"}]
    ),
    "step.skipped": lambda run: run.drop(e.Updating, e.Updated, rank=1, step=LATE),
    "step.non-finite": lambda run: run.change(e.AfterUpdate, BIAS, step=LATE, finite=False),
    "reduction.not-the-mean": lambda run: scaled(run, 1.001, step=LATE),
    "gradient.stale": applied_again,
    "data.repeated-noise": lambda run: run.change(e.Fed, rank=1, step=LATE, generators=digest("1 2")),
    "data.same-noise": lambda run: run.change(e.Fed, step=LATE, generators=OTHER),
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_at_one_late_step_is_found_at_that_step(code, tmp_path):
    report, repeated = judged(FAULTS[code](long(ranks=3)), tmp_path)
    assert (report.findings[0].code, report.findings[0].step) == (code, LATE)
    assert repeated >= 12


def test_shards_that_are_clipped_unequally_at_one_late_step(tmp_path):
    run = sharded()
    for each in run.find(e.Rescaled, rank=1, step=LATE)[0].gradients:
        each.reduced = [1.01 * value for value in each.reduced]
    first = judged(run, tmp_path)[0].findings[0]
    assert (first.code, first.step) == ("step.shards-scaled-unequally", LATE)


def test_shards_must_keep_one_step_count(tmp_path):
    run = rarely_used()
    run.find(e.AfterUpdate, TABLE, rank=1, step=LATE)[0].state["step"] = "3"
    assert [(each.code, each.step) for each in judged(run, tmp_path)[0].findings] == [("step.state-differs", LATE)]


def test_replicas_of_a_shard_must_stay_equal(tmp_path):
    run = long()
    boxes = {name: (((0, 1),),) * len(shape) for name, shape in SHAPES.items()}
    run.change(e.Inventory, shardings=[e.Sharding(by="FSDP", ranks=(0, 1), replicas=(0, 1), boxes=boxes)])
    report, repeated = judged(run.change(e.Gradient, TABLE, rank=1, step=LATE, fingerprint=OTHER), tmp_path)
    assert [(each.code, each.step) for each in report.findings] == [("step.gradients-differ", LATE)]
    assert repeated >= 12


def test_a_rarely_used_shard_that_is_written_to_once(tmp_path):
    run = rarely_used().change(e.BeforeUpdate, TABLE, rank=1, step=LATE, swept=OTHER)
    skipped = judged(run, tmp_path)[0].checks["step"].skipped
    assert f"changes of {TABLE} between updates" in [each.what for each in skipped]


def test_the_only_gradient_of_a_shard_is_not_passed_over(tmp_path):
    run = sharded().change(e.Gradient, TABLE, peak=0.0).change(e.Gradient, TABLE, rank=1, step=LATE, peak=0.5)
    assert judged(run, tmp_path)[0].findings == []


def test_a_table_that_has_learnt_and_is_updated_once_more_when_frozen(tmp_path):
    run = sharded().change(e.Sharding, by="TorchRec").change(e.Gradient, TABLE, step=range(10, 30), peak=0.0)
    for rank in range(2):
        run.add(*run.find(e.Inventory, rank=rank), rank=rank, step=10)
    run.change(e.TensorInfo, TABLE, step=10, trainable=False).change(e.Gradient, TABLE, step=LATE, peak=0.5)
    assert [(each.code, each.step) for each in judged(run, tmp_path)[0].findings] == [("step.frozen-updated", LATE)]


def test_a_parameter_that_leaves_after_an_undone_update_does_not_keep_steps_from_repeating(tmp_path):
    run = long()
    run.change(e.BeforeUpdate, BIAS, step=5, swept=run.find(e.BeforeUpdate, BIAS, step=4)[0].swept)
    assert judged(run.drop(e.BeforeUpdate, e.AfterUpdate, name=BIAS, step=range(6, 30)), tmp_path)[1] >= 18


@pytest.mark.parametrize(("first", "found"), [(12, [("data.same-samples", 12)]), (20, [])])
def test_ranks_that_get_the_same_batches_from_some_step_on(first, found, tmp_path):
    run = long()
    for step in range(first, 30):
        run.change(e.Fed, step=step, inputs=digest(str(step)))
    assert [(each.code, each.step) for each in judged(run, tmp_path)[0].findings] == found


def test_updates_that_are_undone_from_some_step_on(tmp_path):
    run = long()
    run.change(e.BeforeUpdate, BIAS, step=range(12, 30), swept=run.find(e.BeforeUpdate, BIAS, step=11)[0].swept)
    assert [(each.code, each.step) for each in judged(run, tmp_path)[0].findings] == [("step.update-undone", 11)]


def test_steps_repeat_again_after_a_fault_that_lasts(tmp_path):
    report, repeated = judged(scaled(long(), 2, step=LATER), tmp_path)
    assert [(each.code, each.step) for each in report.findings] == [("reduction.not-the-mean", LATE)]
    assert repeated >= 18


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_updates_that_the_checks_did_not_see_are_counted(dtype, tmp_path):
    run = long().change(e.BeforeUpdate, BIAS, swept=OTHER).change(e.AfterUpdate, BIAS, weights=OTHER)
    if dtype == "bfloat16":  # a step that would be too small to count in float32
        run.change(e.Gradient, BIAS, step=range(0, 30, 2), peak=2**-14)
    report, repeated = judged(run.change(e.TensorInfo, dtype=dtype), tmp_path)
    assert [each.message for each in report.findings] == [f"30 updates with a gradient left {BIAS} exactly as it was."]
    assert repeated >= 20


def test_a_gradient_without_a_fingerprint_is_followed_on_every_rank(tmp_path):
    run = sharded().change(e.BeforeUpdate, period=4).change(e.Gradient, fingerprint="")
    run.change(e.Gradient, TABLE, peak=0.0).change(e.Gradient, TABLE, rank=1, step=LATE, peak=0.5)
    report, repeated = judged(run.change(e.Reduction, reduced_part="").drop(e.Reduced), tmp_path)
    assert report.findings == []
    assert repeated >= 12


def test_a_warning_about_a_hooks_reduction_does_not_excuse_ddps(tmp_path):
    run = scaled(long().change(e.Reduced, step=range(8), by="a communication hook"), 2, step=[3, LATE])
    assert [(each.code, each.severity) for each in judged(run, tmp_path)[0].findings] == [
        ("reduction.not-the-mean", "error")
    ]


def test_the_follower_goes_on_after_events_that_the_spool_gave_up(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SPOOL_FILE_BYTES", 2500)
    monkeypatch.setattr(writer, "SPOOL_FILES", 3)
    job = Job(FAULTS["step.gradients-differ"](long()), tmp_path)
    for step in (*range(1, 10), *range(16, 26)):
        job.train(step)
    assert followed(job.stored).has_error


def test_the_follower_gets_on_however_short_its_turns_are(tmp_path):
    follower = Follower(Job(long(), tmp_path).train(25).stored, BUILT_IN)
    assert not all(follower.advance(seconds=-1) for _ in range(30))
    assert follower.step >= 22


VALUES = {
    e.BeforeUpdate: ("swept",),
    e.AfterUpdate: ("weights", "state"),
    e.Gradient: ("fingerprint",),
    e.Reduction: ("local", "reduced", "repeats"),
    e.Fed: ("inputs", "generators"),
    e.Updating: ("groups",),
    e.Loss: ("value",),
}


def mutate(run, draw):
    """Give a value that of another step or rank, or another size: on some ranks, at one step or from then on."""
    kind = draw.choice([each for each in VALUES if each is not e.Reduction or len(run.journals) > 1])
    field, name = draw.choice(VALUES[kind]), draw.choice(PARAMETERS) if kind in list(VALUES)[:4] else None
    everyone = range(len(run.journals))
    first, back, source = draw.randrange(8, 28), draw.choice([0, 1, 1, 5]), draw.choice([0, None])
    factor = draw.choice([0, 1 + 1e-6, 1 + 1e-4, 1.1, 2, 500])
    for step in draw.choice([[first], range(first, 30)]):
        for rank in draw.choice([everyone, everyone[-1:]]):
            value = getattr(run.find(kind, name, rank=rank if source is None else source, step=step - back)[0], field)
            if field == "groups":
                value = [value[0] | {"lr": repr(float(factor)).removesuffix(".0")}]
            elif field == "repeats":
                value = max(1, int(factor))
            elif kind is e.Reduction and not back:
                value = [factor * each for each in value]
            setattr(run.find(kind, name, rank=rank, step=step)[0], field, copy.deepcopy(value))


def outcome(report):
    """After a finding, the counts and the heat map may differ a little."""
    found = [(each.code, each.severity, each.step, each.tensor, each.ranks) for each in report.findings]
    return report.verdict, found, {name: (each.status, each.skipped) for name, each in report.checks.items()}


@pytest.mark.parametrize("seed", range(40))
def test_any_change_of_values_has_the_same_outcome(seed, tmp_path):
    draw = random.Random(seed)
    mutate(run := list(RUNS.values())[seed % len(RUNS)](), draw)
    assert outcome(judge(Job(run, tmp_path).end())) == outcome(run.judge())
