"""TorchRec's tables on built journals: the fused updates, and the features that reach them."""

import pytest

from rig.store import events as e
from tests.checks.pairs import Found, expect, pair
from tests.checks.stored import TABLE, ddp

IGNORED = "step.setting-ignored"
BY_ROWS, BY_COLUMNS = ([((0, 15), (0, 4)), ((15, 30), (0, 4))], [((0, 30), (0, 2)), ((0, 30), (2, 4))])


def fused(optimizer="Adagrad", boxes=BY_ROWS, lr="0.1", **fields):
    """Two ranks have a shard of the table each."""
    run = ddp(script=True).change(e.Reduced, by="TorchRec")
    for wrapping in run.find(e.Wrapping):
        wrapping.carried.remove(TABLE)
    for rank, box in enumerate(boxes):
        ranges = {TABLE: tuple((each,) for each in box)}
        run.change(
            e.Inventory, rank=rank, shardings=[e.Sharding(by="TorchRec", ranks=(0, 1), replicas=(rank,), boxes=ranges)]
        )
    run.change(e.TensorInfo, TABLE, sparse_table=False)
    for each in run.find(e.AfterUpdate, TABLE):
        del each.state["step"]  # only the kernels of Adam and its like count their steps
    run.change(e.BeforeUpdate, TABLE, fused=e.Fused(**{"given": {"learning_rate": "0.1"}} | fields))
    return run.change(e.Updating, "SparseAdam", optimizer=f"fused {optimizer}", groups=[{"lr": lr}])


@pair(Found("step.wrong-update", TABLE, 1, [1], says="row 17"))
def test_a_row_moves_wrongly(faulty):
    return fused().change(e.AfterUpdate, TABLE, rank=1, step=1, wrong=[17] * faulty)


@pair(Found("step.frozen-updated", TABLE, 0, [0, 1]))
def test_a_frozen_table_is_trained_unless_its_rate_is_zero(faulty):
    return fused(lr="0.1" if faulty else "0").change(e.TensorInfo, TABLE, trainable=False)


@pair(Found(IGNORED, TABLE, 0, says="weight_decay=0.01", severity="error"))
def test_decay_needs_a_mode(faulty):
    given = {"learning_rate": "0.1", "weight_decay": "0.01", "weight_decay_mode": "NONE" if faulty else "L2"}
    return fused("row-wise Adagrad", given=given)


@pair(Found(IGNORED, TABLE, 0, remedy="For a learning rate", says="0.05"))
def test_a_new_rate_has_not_reached_the_kernel(faulty):
    return fused(lr="0.1" if faulty else "0.05", rates=[0.05, 0.1])


def test_the_kernels_rate_may_be_set_directly():
    expect(fused(lr="0.05", rates=[0.1, 0.1]).judge())


@pair(Found(IGNORED, TABLE, 0, remedy="Without a fused optimizer"))
def test_the_default_optimizer_is_meant_if_its_rate_is_set(faulty):
    return fused("SGD", lr="0.01" if faulty else "0.5", given={}, rates=[0.01 if faulty else 0.5])


@pair(Found(IGNORED, TABLE, 0, [1], remedy="For initial weights", severity="error"))
def test_weights_are_drawn_anew(faulty):
    return fused().add(*[e.Redrawn(name=TABLE)] * faulty, rank=1)


@pair(Found("step.state-split", TABLE, 0))
def test_row_wise_state_on_column_shards(faulty):
    return fused("row-wise Adagrad", BY_COLUMNS if faulty else BY_ROWS)


@pair(Found("step.updated-twice", TABLE, 0, remedy="If fused", says="2 times"))
def test_two_lookups_add_up_only_with_sgd(faulty):
    return fused("Adagrad" if faulty else "SGD", lookups=2)


@pair(Found("step.updated-twice", TABLE, 1, remedy="If fused", says="several backward passes"))
def test_a_second_pass_is_a_step_of_its_own_after_another_optimizers(faulty):
    run = fused("SGD")
    again = run.find(e.Updating, "fused SGD", rank=0, step=1)[0], run.find(e.Updated, rank=0, step=1)[0]
    return run.add(*again, step=1, after=e.Reduced if faulty else e.Updated)


@pair(Found("step.lost-on-resume", TABLE, 2, severity="warning", says="trained weights"))
def test_the_state_is_empty_under_trained_weights(faulty):
    run = fused().change(e.BeforeUpdate, TABLE, step=2, fresh=True)
    return run if faulty else run.change(e.BeforeUpdate, TABLE, step=2, swept="those of a new model")


@pair(Found("step.lost-on-resume", TABLE, 0, severity="warning", says="set_optimizer_step"))
def test_adam_counts_from_one_with_old_state(faulty):
    return fused("ADAM").change(e.AfterUpdate, TABLE, step=0, state={"step": "1" if faulty else "9"})


@pytest.mark.parametrize(
    ("factor", "severity", "remedy"), [(2, "warning", "If TorchRec sums"), (3, None, "With TorchRec")]
)
def test_the_owners_do_not_get_the_mean(factor, severity, remedy):
    run = fused()
    for each in run.find(e.Reduction, TABLE, step=1):
        each.reduced = [factor * number for number in each.reduced]
    expect(run.judge(), Found("reduction.not-the-mean", TABLE, 1, severity=severity, remedy=remedy))


@pair(Found("data.keys-reordered", TABLE, 2, [1], says="the ids of item, not user"))
def test_keys_change_their_order(faulty):
    return fused().add(*[e.KeysReordered(name=TABLE, feature="user", key="item")] * faulty, rank=1, step=2)


@pair(Found("data.columns-reordered", "bags", 0, says="item, user under this plan"))
def test_the_output_is_taken_by_position(faulty):
    return fused().add(*[e.ColumnsReordered(name="bags", keys=["item", "user"], declared=["user", "item"])] * faulty)
