"""Built journals: where each gradient goes, and what changes each weight."""

import pytest

from rig.store import events as e
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import BIAS, TABLE, WEIGHT, ddp, single, tensor, unwrapped


def dropping(steps=range(4), **fields):
    return single().add(e.Dropped(**{"name": BIAS, "where": "a.py:3", "next": "a.py:3", **fields}), step=steps)


@pair(Found("gradient.dropped", None, 0, severity="error"))
def test_a_pass_at_other_weights_may_be_dropped(faulty):
    return dropping(moved=not faulty)


@pair(Found("gradient.dropped", None, 0))
def test_another_line_drops_its_pass_in_every_step(faulty):
    return dropping(range(4) if faulty else [0], next="a.py:9")


def test_the_report_says_where_a_gradient_went():
    assert "some gradients from a.py:3" in skipped(dropping(read=True).judge(), "gradient")


@pair(Found("gradient.not-clipped", None, 0))
def test_a_clip_has_no_gradients_more_than_once(faulty):
    return single().add(e.IdleClip(where="a.py:3"), step=range(1 + faulty))


@pair(Found("reduction.shared-values", TABLE, 0, [0, 1]))
def test_a_sparse_gradient_shares_its_values(faulty):
    return ddp().add(*[e.Aliased(name=TABLE)] * faulty)


@pair(Found("reduction.not-the-mean", BIAS, severity="warning", remedy="By hand or in a communication hook"))
def test_a_sum_is_right_for_a_loss_that_is_divided_by_the_world_size(faulty):
    run = unwrapped().change(e.Loss, divisor=4.0 if faulty else 2.0)
    for each in run.find(e.Reduction, BIAS):
        each.reduced = [2 * value for value in each.reduced]
    return run


@pair(Found("step.update-undone", BIAS, 0))
def test_every_update_begins_from_the_first_weights(faulty):
    return single().change(e.BeforeUpdate, BIAS, step=range(4 if faulty else 3), swept="first")


@pair(Found("step.stale-master", BIAS, 0))
def test_other_tensors_are_masters_only_if_the_script_writes_the_weights(faulty):
    run = single().add(e.StaleMaster(name=BIAS))
    return run.change(e.Updating, "Adam", optimizer=e.MANUAL if faulty else "Adam")


@pair(Found("step.never-changed", BIAS, 0))
def test_a_tiny_gradient_may_change_nothing(faulty):
    run = single().change(e.BeforeUpdate, BIAS, swept="first").change(e.AfterUpdate, BIAS, weights="first")
    return run.change(e.Gradient, BIAS, peak=0.5 if faulty else 1e-9)


@pair(Found("step.masked-entries-move", WEIGHT, 0))
def test_a_mask_that_varies_freezes_nothing(faulty):
    return single().add(e.Masked(name=WEIGHT, entries=4, moved=4, released=int(not faulty)), step=[1, 2, 3])


@pair(Found("step.untied", WEIGHT, 0, severity="error"))
def test_torch_has_separated_two_tied_weights(faulty):
    return single().add(*[e.Untied(name=WEIGHT, other=TABLE)] * faulty)


@pair(Found("gradient.unreached", "copy.weight"))
def test_an_unused_attribute_counts_only_in_an_optimizer(faulty):
    run = single().add_tensor("copy.weight", "attribute", trainable=True)
    run.find(e.Final)[0].parameters.append(e.FinalParameter(name="copy.weight", optimized=faulty))
    return run


@pair(Found("step.wrong-padding", TABLE, 0, says="id 9"), otherwise=[Found("step.padding-not-zero", TABLE)])
def test_the_model_masks_another_id(faulty):
    return single().add(e.PaddingUsed(name=TABLE, row=0, masked=9 if faulty else None))


@pair(Found("step.padding-not-zero", TABLE, 0))
def test_the_loss_depends_on_the_padding_row(faulty):
    return single().add(*[e.PaddingUsed(name=TABLE, row=0)] * faulty)


@pair(Found("step.unfrozen", TABLE, 0))
def test_a_table_replaces_a_frozen_one(faulty):
    return single().add(*[e.Unfrozen(name=TABLE)] * faulty)


@pair(Found("step.zero-table", TABLE, 0))
def test_a_table_may_start_at_zero_beside_another(faulty):
    run = single().add_tensor("words.weight", "buffer").add(e.LookedUp(name=TABLE, zero=True))
    return run.add(*[e.LookedUp(name="words.weight")] * (not faulty))


@pair(Found("step.schedule-misplaced", None, 1, says="3 steps"))
def test_the_rate_may_be_zero_at_the_very_end(faulty):
    return single().change(e.Updating, step=range(1 if faulty else 2, 4), groups=[{"lr": "0"}])


@pair(Found("step.lost-on-save", BIAS, 1, severity="warning", remedy="If a trained weight is left out"))
def test_a_second_file_may_have_the_rest(faulty):
    run = single().add(e.Saved(names=[TABLE], missing=[BIAS]), step=1)
    return run.add(*[e.Saved(names=[BIAS], missing=[TABLE])] * (not faulty), step=1)


@pytest.mark.parametrize("custom", [False, True])
def test_only_the_scripts_own_optimizer_may_divide_its_state(custom):
    report = ddp().change(e.AfterUpdate, BIAS, rank=1, state={}).change(e.Updating, custom=custom).judge()
    expect(report, *[Found("step.state-differs", BIAS)] * (not custom))


@pytest.mark.parametrize("build", [ddp, unwrapped])
def test_a_divided_state_is_listed_as_not_checked(build):
    report = build().change(e.AfterUpdate, BIAS, rank=1, state={}).change(e.Updating, custom=True).judge()
    assert "each rank keeps its own part" in skipped(report, "step")


@pytest.mark.parametrize("idle", [0, 2])
def test_a_divided_state_stays_divided_in_a_step_that_changes_no_weight(idle):
    run = ddp().change(e.AfterUpdate, BIAS, rank=1, state={}).change(e.Updating, custom=True)
    run.change(e.BeforeUpdate, BIAS, step=idle, swept="same").change(e.AfterUpdate, BIAS, step=idle, weights="same")
    assert ("step.state-differs" in [each.code for each in run.judge().findings]) == (idle == 0)


@pair(Found("placement.order-differs", BIAS, ranks=[1]))
def test_the_ranks_register_their_layers_in_other_orders(faulty):
    return ddp().change(e.Wrapping, rank=1 if faulty else None, carried=[TABLE, BIAS, WEIGHT])


@pair(Found("placement.uninitialised", WEIGHT, 0))
def test_nothing_fills_a_tensor_after_to_empty(faulty):
    return single().add(*[e.Uninitialised(name=WEIGHT)] * faulty)


CRASH = {"leads_to": ["run.raised"], "otherwise": [Found("run.crash")]}


@pair(Found("placement.sparse-size", "adj", says="40 x 39"), **CRASH)
def test_a_matrix_is_too_small(faulty):
    operands = [tensor("adj", shape=(40, 39), layout="COO" if faulty else "dense"), tensor("x", shape=(40, 8))]
    return single().crash("Expected dim 0 size 39, got 40", on_line=operands)


@pair(Found("placement.wrapper-attribute", says="`config`"), **CRASH)
def test_a_wrapper_lacks_an_attribute(faulty):
    owner = "DistributedDataParallel" if faulty else "Net"
    return ddp().crash(f"'{owner}' object has no attribute 'config'", type="AttributeError")


@pair(Found("placement.collective-operands", says="all_gather"), **CRASH)
def test_a_collective_refuses_its_tensors(faulty):
    return ddp().crash("invalid output tensor list at index 0", calls=["all_gather" if faulty else "stack"])


@pair(Found("placement.outputs-differ", ranks=[1], says="[2, 3]"), **CRASH)
def test_the_replicas_outputs_cannot_be_joined(faulty):
    message = "Input tensor at index 1 has invalid shape [2, 3], but expected [2, 5]"
    return single().crash(message, calls=["DataParallel.gather" if faulty else "forward"])


@pytest.mark.parametrize(("silence", "verdict"), [([], "fail"), (["gradient.still-scaled"], "pass")])
def test_a_code_that_was_only_a_warning_can_still_be_silenced(silence, verdict):
    run = single(silence=silence).add(e.StillScaled(how="clipped", name=None, scale=1024.0))
    assert run.judge().verdict == verdict


@pair(Found("step.update-undone", TABLE, 0))
def test_updates_that_were_read_again_say_nothing_of_the_steps_that_are_not_checked(faulty):
    run = single(script=True, every=1 if faulty else 10).change(e.BeforeUpdate, TABLE, period=5)
    return run.change(e.BeforeUpdate, TABLE, step=[1, 2, 3], since_last="undone")


@pair(Found("gradient.discarded", BIAS))
def test_a_gradient_that_is_zeroed_at_the_checked_steps_may_be_applied_at_the_others(faulty):
    run = single(script=True, every=1 if faulty else 10).change(e.FinalParameter, applied=True)
    return run.change(e.Gradient, BIAS, peak=0.0, cleared=True)


def read_in_mid_training(*then, step=1):
    """The table differs in rows that no update reads. All ranks go on from the same weights."""
    run = ddp(script=True).add(*then, step=step, after=e.Inspected)
    for rank in range(2):
        table = e.FinalParameter(name=TABLE, turn=step, reached=True, optimized=True, anew=True, weights=str(rank))
        run.add(e.Final(parameters=[table]), rank=rank, step=step, after=e.Inspected)
    return run


LOAD = e.Restored(what="weights", names=[TABLE, WEIGHT, BIAS])
SPREAD = Found("step.weights-differ", TABLE, says="in mid-training")


@pair(SPREAD)
def test_only_a_reading_before_a_load_is_compared_in_mid_training_even_at_the_last_step(faulty):
    return read_in_mid_training(*[LOAD] * faulty, step=3)


@pair(SPREAD)
def test_ranks_may_differ_until_a_load_that_comes_before_ddp(faulty):
    run = read_in_mid_training(LOAD)
    wrapping = run.find(e.Wrapping)[0]
    return run if faulty else run.drop(e.Wrapping).add(wrapping, step=1, after=e.Restored)


@pair(Found("step.weights-differ", TABLE, remedy="With shards"))
def test_ranks_may_differ_until_a_load_that_comes_before_sharding(faulty):
    run, boxes = read_in_mid_training(LOAD).drop(e.Wrapping), {TABLE: (((0, 30),), ((0, 4),))}
    run.change(e.Inventory, shardings=[e.Sharding(by="FSDP", ranks=(0, 1), replicas=(0, 1), boxes=boxes)])
    return run.change(e.Updating, first_updates=3).change(e.Updating, step=[1, 2, 3], first_updates=3 if faulty else 6)
