"""The step family on built journals: do the ranks make the same updates, and only those that the optimizer promises?"""

import pytest

from rig.store.events import (
    AfterUpdate,
    BeforeUpdate,
    Fed,
    FinalParameter,
    Gradient,
    Parted,
    Reduced,
    Restored,
    TensorInfo,
    Updated,
    Updating,
    Wrapping,
)
from rig.store.measurements import Difference, Lost, Resumed
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import BIAS, PARAMETERS, TABLE, WEIGHT, ddp, single, unwrapped


def on(faulty, rank=1):
    """A difference between ranks is a change on one rank. The near miss makes the same change on all."""
    return rank if faulty else None


def diverged(run, name, rank, step):
    """From this step's update on, the rank has other weights."""
    later = range(step + 1, 4)
    run.change(AfterUpdate, name, rank=rank, step=[step, *later], weights="other")
    return run.change(BeforeUpdate, name, rank=rank, step=later, swept="other").change(
        FinalParameter, name, rank=rank, weights="other"
    )


@pair(Found("step.gradients-differ", BIAS, 1, [2]), leads_to=["step.weights-differ"])
def test_one_rank_applies_another_gradient(faulty):
    run = ddp(ranks=3).change(Gradient, BIAS, rank=on(faulty, 2), step=1, fingerprint="other")
    return diverged(run, BIAS, on(faulty, 2), step=1)


@pair(Found("step.gradients-differ", BIAS, 1, [0], says="rank 0 against ranks 1, 2"))
def test_the_minority_is_named_even_if_it_is_rank_0(faulty):
    return ddp(ranks=3).change(Gradient, BIAS, rank=on(faulty, 0), step=1, fingerprint="other")


@pair(Found("step.gradients-differ", BIAS, 1, [1]))
def test_one_rank_has_no_gradient(faulty):
    return ddp().change(BeforeUpdate, BIAS, rank=on(faulty), step=1, gradient=None)


@pair(Found("step.gradients-differ", TABLE, 2, [1], remedy="If DDP did not reduce"), leads_to=["step.gradients-differ"])
def test_no_forward_pass_went_through_ddp(faulty):
    run = ddp().change(Updating, step=2, reductions=0)
    return run.change(Gradient, rank=on(faulty), step=2, fingerprint="local")


@pair(Found("step.gradients-differ", BIAS, 0, [1], remedy="If it came after DDP"))
def test_a_parameter_was_unfrozen_after_wrapping(faulty):
    return ddp().change(Wrapping, frozen=[BIAS]).change(Gradient, BIAS, rank=on(faulty), step=0, fingerprint="local")


@pair(Found("step.hyperparameters-differ", TABLE, 2, [1], says="lr is 0.1 on rank 1"), leads_to=["step.weights-differ"])
def test_a_scheduler_steps_on_one_rank(faulty):
    run = ddp().change(Updating, "SparseAdam", rank=on(faulty), step=2, groups=[{"lr": "0.1", "eps": "1e-08"}])
    return diverged(run, TABLE, on(faulty), step=2)


@pair(Found("step.weights-differ", BIAS, 2, [1]))
def test_weights_differ_before_the_update(faulty):
    return ddp().change(BeforeUpdate, BIAS, rank=on(faulty), step=2, swept="other")


@pair(Found("step.weights-differ", BIAS, 2, [1]))
def test_weights_differ_after_the_update(faulty):
    return diverged(ddp(), BIAS, on(faulty), step=2)


@pair(Found("step.weights-differ", TABLE, 1, [1]))
def test_the_rows_in_use_of_a_large_table_differ(faulty):
    run = ddp().change(BeforeUpdate, TABLE, period=5, touched="same")
    return run.change(BeforeUpdate, TABLE, rank=on(faulty), step=1, touched="other")


@pair(Found("step.weights-differ", TABLE, 0, [1], remedy="With max_norm"))
def test_max_norm_rescales_each_ranks_own_rows(faulty):
    run = ddp().change(TensorInfo, TABLE, max_norm=True)
    return run.change(BeforeUpdate, TABLE, rank=on(faulty), step=0, swept="rescaled")


@pair(Found("step.weights-differ", TABLE, 3, [1]))
def test_only_the_final_weights_differ(faulty):
    return ddp().change(FinalParameter, TABLE, rank=on(faulty), weights="other")


@pair(Found("step.weights-differ", BIAS, 3, [1], severity="warning"))
def test_one_rank_loads_a_checkpoint_after_the_last_update(faulty):
    return ddp(script=True).change(FinalParameter, BIAS, rank=on(faulty), weights=None, rewritten="best")


@pair(
    Found("step.weights-differ", BIAS, 3, [1]),
    otherwise=[Found("step.weights-differ", BIAS, severity="warning")],
)
def test_a_write_that_follows_an_unapplied_gradient_is_an_update(faulty):
    run = ddp(script=True).change(FinalParameter, BIAS, weights=None, rewritten="one", gradient_pending=faulty)
    return run.change(FinalParameter, BIAS, rank=1, rewritten="other")


@pair(Found("step.weights-differ", BIAS, 1, [1]))
def test_local_sgd_may_let_weights_differ(faulty):
    return diverged(ddp().add(Parted(names=[WEIGHT if faulty else BIAS])), BIAS, 1, step=1)


@pair(Found("step.weights-differ", BIAS, 1, [3]))
def test_only_ranks_of_one_ddp_group_are_compared(faulty):
    run = ddp(ranks=4, script=True).drop(Reduced)
    run.change(Wrapping, rank=[0, 1], ranks=(0, 1)).change(Wrapping, rank=[2, 3], ranks=(2, 3))
    return diverged(run, BIAS, [3] if faulty else [2, 3], step=1)


@pair(Found("step.weights-differ", BIAS, 1, [1]))
def test_rank_local_does_not_excuse_a_parameter_in_ddp(faulty):
    return diverged(ddp(rank_local=[BIAS]), BIAS, on(faulty), step=1)


@pair(Found("step.state-differs", TABLE, 2, [1], says="step is 1 on rank 1 and 3 on rank 0"))
def test_one_rank_resets_its_optimizer(faulty):
    return ddp().change(AfterUpdate, TABLE, rank=on(faulty), step=2, state={"step": "1", "exp_avg": "#new"})


@pair(Found("step.state-differs", TABLE, 3, [1]))
def test_only_the_final_state_differs(faulty):
    return ddp().change(FinalParameter, TABLE, rank=on(faulty), state={"step": "4", "exp_avg": "#other"})


@pair(Found("step.state-differs", TABLE, 2, [1], remedy="After Join"))
def test_the_state_differs_after_join(faulty):
    run = ddp().change(Updating, step=1, in_join=True)
    return run.change(AfterUpdate, TABLE, rank=on(faulty), step=2, state={"step": "2"})


@pair(Found("step.skipped", TABLE, 2, [1]), leads_to=["step.skipped"])
def test_one_rank_leaves_out_an_update(faulty):
    return ddp().drop(Updating, Updated, rank=on(faulty), step=2)


@pair(Found("step.skipped", TABLE, 2, [1]), leads_to=["step.skipped"])
def test_inside_join_a_rank_may_make_fewer_updates(faulty):
    return ddp().drop(Updating, Updated, rank=1, step=2).change(Updating, step=2, in_join=not faulty)


@pair(Found("step.skipped", TABLE, 2, [1]))
def test_one_rank_goes_on_to_a_second_backward_pass(faulty):
    run = ddp().change(Updating, rank=on(faulty), step=2, reductions=2)
    return run.change(Gradient, TABLE, rank=on(faulty), step=2, fingerprint="later")


@pair(Found("step.unsynchronised", TABLE, 1, [1], severity="error"))
def test_a_parameter_outside_ddp_diverges(faulty):
    run = ddp(rank_local=[] if faulty else ["table.*"]).change(Wrapping, carried=[WEIGHT, BIAS])
    return diverged(run.change(BeforeUpdate, TABLE, step=0, start="same"), TABLE, 1, step=1)


@pair(Found("step.unsynchronised", BIAS, 0, [1], remedy="If gradients are reduced by hand", severity="error"))
def test_ranks_share_gradients_and_start_from_different_weights(faulty):
    return unwrapped().change(BeforeUpdate, BIAS, rank=on(faulty), step=0, start="other")


@pair(Found("step.unsynchronised", None, None, [], remedy="Without DDP, or for a shard"))
def test_each_rank_of_a_script_trains_its_own_model(faulty):
    run = unwrapped(rank_local=[] if faulty else ["*"]).drop(Reduced)
    return run.change(BeforeUpdate, rank=1, step=0, start="other").change(Gradient, rank=1, fingerprint="own")


@pair(Found("step.replaced-parameter", TABLE, 2, [0]), leads_to=["step.not-optimized"])
def test_the_optimizer_holds_a_replaced_parameter(faulty):
    run = single().change(BeforeUpdate, TABLE, step=[2, 3], replaced=faulty)
    return run.change(FinalParameter, TABLE, optimized=not faulty)


@pair(Found("step.not-optimized", BIAS, None, []))
def test_a_parameter_is_in_no_optimizer(faulty):
    run = ddp().drop(BeforeUpdate, AfterUpdate, name=BIAS)
    return run.change(FinalParameter, BIAS, optimized=False, reached=faulty, trainable=faulty)


@pair(Found("step.not-optimized", BIAS, 0, [0], severity="error", remedy="If the step raises"))
def test_every_step_of_the_optimizer_raises(faulty):
    return single(script=True).drop(AfterUpdate, name=BIAS, step=range(4 if faulty else 3))


@pair(Found("step.untouched-rows", TABLE, 1, [0], says="7"))
def test_an_update_changes_rows_without_a_gradient(faulty):
    return single().change(AfterUpdate, TABLE, step=1, strayed=[7] if faulty else None)


@pair(Found("step.untouched-rows", TABLE), otherwise=[Found("step.untouched-rows", TABLE, severity="warning")])
def test_a_step_hook_may_change_rows_without_a_gradient(faulty):
    return single().change(AfterUpdate, TABLE, step=1, strayed=[7]).change(Updated, hooked=not faulty)


@pair(
    Found("step.non-finite", BIAS, 2, [0, 1]),
    otherwise=[Found("step.non-finite", BIAS, 0, severity="warning", remedy="Before the first update")],
)
def test_an_update_leaves_nan_unless_it_was_there_from_the_start(faulty):
    run = ddp().change(AfterUpdate, BIAS, step=[2, 3], finite=False).change(FinalParameter, BIAS, finite=False)
    return run.change(BeforeUpdate, BIAS, step=0, finite=faulty)


@pair(Found("step.non-finite", BIAS, 0, [0], remedy="In fp16"))
def test_eps_rounds_to_zero_in_fp16(faulty):
    return single().change(TensorInfo, dtype="float16").change(AfterUpdate, BIAS, finite=not faulty)


@pair(Found("step.non-finite", BIAS, 3, [0]), otherwise=[Found("step.non-finite", BIAS, severity="warning")])
def test_the_final_weights_are_not_finite(faulty):
    return single().change(FinalParameter, BIAS, finite=False, optimized=faulty, reached=faulty, trainable=faulty)


@pair(Found("step.updated-twice", TABLE, 1, [0]))
def test_two_optimizers_apply_one_gradient(faulty):
    run = single()
    second = run.find(Updating, step=1)[0], run.find(Updated, step=1)[0]
    run.add(*second, step=1, after=Updated).find(BeforeUpdate, TABLE, step=1)[-1].again = faulty
    return run


@pair(Found("step.eval-mode", None, 2, [0, 1]))
def test_training_goes_on_in_eval_mode(faulty):
    """The near miss has no dropout, so the mode changes nothing."""
    return ddp().change(Fed, step=[0, 1], random=faulty).change(Fed, step=[2, 3], eval_mode=True)


@pair(Found("step.eval-mode", None, 0, [0]))
def test_one_rank_trains_in_eval_mode(faulty):
    run = ddp().change(Fed, batch_statistics=True)
    return run.change(Fed, rank=on(faulty, 0), eval_mode=True, batch_statistics=False)


@pair(Found("step.lost-on-resume", TABLE, 0, [0], severity="warning"))
def test_a_script_restores_the_state_of_one_optimizer_of_two(faulty):
    """The near miss loads weights alone, as fine-tuning does."""
    restored = [Restored(what="weights", names=[*PARAMETERS]), *[Restored(what="state", names=[WEIGHT, BIAS])] * faulty]
    return single(script=True).add(*restored).change(BeforeUpdate, TABLE, step=0, fresh=True)


@pair(Found("step.lost-on-resume", TABLE, 2, [0], severity="warning"))
def test_a_script_reloads_weights_that_it_trained_and_builds_a_new_optimizer(faulty):
    run = single(script=True).add(Restored(what="weights", names=[TABLE]), step=2)
    return run.change(BeforeUpdate, TABLE, step=2, fresh=faulty)


def resumed(*lost, differs=False):
    difference = Difference(tensor=BIAS, error=0.5, threshold=1e-4, what="update") if differs else None
    return single(resume=2).add(Resumed(compared=9, lost=[*lost], difference=difference), step=2, after=Updated)


@pair(Found("step.lost-on-resume", BIAS, 2, [0]))
def test_the_resumed_step_differs(faulty):
    return resumed(differs=faulty)


@pair(
    Found("step.lost-on-resume", "mixer", 2, remedy="For a tensor attribute"),
    otherwise=[Found("step.lost-on-resume", "mixer", 2, severity="warning", remedy="For a tensor attribute")],
)
def test_a_lost_attribute_is_an_error_if_it_is_trained(faulty):
    return resumed(Lost(name="mixer", kind="attribute", what="its values", trained=faulty))


def test_a_lost_scheduler_explains_the_lost_learning_rate():
    rate = Lost(name=BIAS, kind="setting", what="Adam's lr", trained=True)
    report = resumed(rate, Lost(name="StepLR", kind="scheduler", what="its state", trained=True)).judge()
    expect(report, Found("step.lost-on-resume", "StepLR"))


def test_separate_faults_are_separate_root_causes_in_the_order_of_their_steps():
    run = ddp().change(Gradient, TABLE, rank=1, step=2, fingerprint="other")
    report = diverged(run, BIAS, 1, step=1).judge()
    expect(report, Found("step.weights-differ", BIAS, 1), Found("step.gradients-differ", TABLE, 2))


@pytest.mark.parametrize("final", [True, False])
def test_the_report_says_how_often_the_rows_of_a_large_table_are_read(final):
    run = ddp().change(BeforeUpdate, TABLE, period=5)
    report = (run if final else run.change(FinalParameter, TABLE, weights=None)).judge()
    expect(report)
    assert "once in 5 updates" in skipped(report, "step")
    assert ("all at the end" in skipped(report, "step")) == final
