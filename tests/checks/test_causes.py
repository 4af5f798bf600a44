"""Which finding follows from which. The pairs in the families' files cover the links within one family."""

from signal import SIGKILL

import pytest

from rig.store.events import (
    AfterUpdate,
    BeforeUpdate,
    FinalParameter,
    Gradient,
    Loss,
    LostUpdate,
    Reduced,
    Replicated,
    Updated,
    Updating,
)
from rig.store.measurements import Compared
from tests.checks.pairs import Found, expect
from tests.checks.stored import BIAS, TABLE, WEIGHT, ddp, dp, single, unwrapped
from tests.checks.test_parity import off, script
from tests.checks.test_reduction import BY_USER, scaled

BETWEEN_RANKS = {  # each makes rank 1 differ at step 2
    "step.gradients-differ": lambda run: run.change(Gradient, WEIGHT, rank=1, step=2, fingerprint="other"),
    "step.hyperparameters-differ": lambda run: run.change(Updating, "Adam", rank=1, step=2, groups=[{"lr": "1"}]),
    "step.weights-differ": lambda run: run.change(AfterUpdate, WEIGHT, rank=1, step=2, weights="other"),
    "step.state-differs": lambda run: run.change(AfterUpdate, WEIGHT, rank=1, step=2, state={}),
    "step.skipped": lambda run: run.drop(BeforeUpdate, AfterUpdate, name=WEIGHT, rank=1, step=2),
}
MISSED_BY_DDP = [
    Found("gradient.unreached", BIAS, severity="error", remedy="Under DDP"),
    Found("gradient.sparse-unused", TABLE),
]


@pytest.mark.parametrize("code", BETWEEN_RANKS)
@pytest.mark.parametrize("cause", MISSED_BY_DDP, ids=lambda cause: cause.code)
def test_ranks_diverge_after_ddp_missed_a_gradient_and_not_before(cause, code):
    def missed_at(step):
        return BETWEEN_RANKS[code](ddp().change(Updating, rank=1, step=step, unfinished=[cause.tensor])).judge()

    expect(missed_at(2), cause, leads_to=[code])
    expect(missed_at(3), Found(code, WEIGHT, 2, [1]), cause)


@pytest.mark.parametrize("code", BETWEEN_RANKS)
def test_later_differences_of_a_parameter_follow_from_its_first(code):
    first = "step.state-differs" if code == "step.weights-differ" else "step.weights-differ"
    fields = {"state": {}} if first == "step.state-differs" else {"weights": "other"}
    report = BETWEEN_RANKS[code](ddp().change(AfterUpdate, WEIGHT, rank=1, step=1, **fields)).judge()
    expect(
        report,
        Found(first, WEIGHT, 1),
        *[Found(code, BIAS, 2)] * (code == "step.hyperparameters-differ"),
        leads_to=[code],
    )


def test_gradients_that_are_not_finite_follow_from_weights_that_are_not():
    report = single().change(AfterUpdate, BIAS, step=1, finite=False).change(Gradient, step=2, peak=None).judge()
    expect(report, Found("step.non-finite", BIAS, 1), leads_to=["gradient.non-finite"])


@pytest.mark.parametrize(
    ("reference", "sharding", "code"),
    [
        ("shard replay", None, "parity.replay-differs"),
        ("global batch", None, "parity.global-batch-differs"),
        ("global batch", "dropped", "parity.wrong-shards"),
        ("optimizer replay", None, "parity.update-differs"),
    ],
)
@pytest.mark.parametrize("family", ["placement", "gradient", "reduction", "step"])
def test_a_parity_error_follows_from_an_error_of_another_family(family, reference, sharding, code):
    lost = LostUpdate(name="mean", how="buffer assigned", replicas=[1])
    run, cause = {
        "placement": (dp().change(Replicated, lost=[lost]), Found("placement.update-lost", "mean", severity="error")),
        "gradient": (ddp().change(Gradient, BIAS, stale=True), Found("gradient.stale", BIAS)),
        "reduction": (scaled(ddp(), 2), Found("reduction.not-the-mean", TABLE)),
        "step": (ddp().change(AfterUpdate, TABLE, strayed=[3]), Found("step.untouched-rows", TABLE)),
    }[family]
    expect(off(run, reference).change(Compared, reference, sharding=sharding).judge(), cause, leads_to=[code])


def test_the_global_batch_confirms_a_warning_about_a_reduction():
    report = off(scaled(ddp(), 2).change(Reduced, by="a communication hook"), "global batch").judge()
    expect(report, Found("parity.global-batch-differs", WEIGHT), leads_to=["reduction.not-the-mean"])


def test_the_optimizer_replay_confirms_a_double_update_and_other_references_do_not():
    def updated_twice():
        run = single()
        run.add(run.find(Updating, step=1)[0], run.find(Updated, step=1)[0], step=1, after=Updated)
        return run.change(BeforeUpdate, TABLE, step=1, again=True)

    confirmed, unrelated = (off(updated_twice(), each).judge() for each in ("optimizer replay", "exact twin"))
    expect(confirmed, Found("parity.update-differs", WEIGHT), leads_to=["step.updated-twice"])
    expect(unrelated, Found("parity.wrong-kernel", WEIGHT), Found("step.updated-twice", TABLE))


def test_missing_evidence_follows_from_a_kill():
    run = ddp().cut().end(-SIGKILL)
    run.endings[1] = None
    expect(run.judge(), Found("run.killed", None, 1, [0]), leads_to=["run.evidence-missing"])


@pytest.mark.parametrize(
    ("keys", "roots"),
    [
        ({}, [Found("reduction.not-the-mean", TABLE, **BY_USER)]),
        ({"silence": ["reduction.*"]}, [Found("parity.one-rank-differs", TABLE, severity="warning")]),
        (
            {"promote": ["parity.*"]},
            [
                Found("parity.one-rank-differs", TABLE, severity="error"),
                Found("reduction.not-the-mean", TABLE, **BY_USER),
            ],
        ),
    ],
    ids=["as it is", "cause silenced", "consequence promoted"],
)
def test_a_consequence_is_never_hidden_by_a_silenced_or_milder_cause(keys, roots):
    expect(scaled(script(**keys), 2).change(Reduced, by="a communication hook").judge(), *roots)


MASK = Found("step.non-finite", BIAS, severity="warning", remedy="Before the first update")


def masked():
    return ddp().change(BeforeUpdate, BIAS, step=0, finite=False)


def test_a_mask_does_not_hide_a_gradient_that_is_not_finite():
    expect(masked().change(Gradient, WEIGHT, step=2, peak=None).judge(), Found("gradient.non-finite", WEIGHT, 2), MASK)


def test_a_mask_does_not_hide_a_loss_that_is_not_finite():
    expect(masked().change(Loss, step=[2, 3], value=None).judge(), Found("gradient.non-finite", None, 2), MASK)


def test_a_write_after_training_does_not_hide_diverged_weights():
    run = ddp().change(FinalParameter, WEIGHT, rank=1, weights=None, rewritten="loaded")
    report = run.change(FinalParameter, BIAS, rank=1, weights="other").judge()
    expect(report, Found("step.weights-differ", BIAS), Found("step.weights-differ", WEIGHT, severity="warning"))


def test_the_heat_map_hides_a_difference_that_is_intended():
    def rows(**plan):
        run = unwrapped(**plan).change(AfterUpdate, BIAS, rank=1, step=[2, 3], weights="other")
        return run.judge().heat_map.rows[BIAS]

    assert (rows(), rows(rank_local=[BIAS])) == ("==!w", "==--")
