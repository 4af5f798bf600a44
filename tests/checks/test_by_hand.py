"""Sharding by hand, on built journals."""

from rig.store.events import (
    AfterUpdate,
    BeforeUpdate,
    Exchanged,
    ExchangedTensor,
    Fed,
    FinalParameter,
    Followed,
    Gradient,
    HandShards,
    ModelParallel,
    Reduced,
    Reduction,
    Restored,
    SumGradient,
    Updated,
    Updating,
    Wrapping,
)
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import BIAS, TABLE, WEIGHT, ddp, unwrapped
from tests.checks.test_data import same_batches
from tests.checks.test_shards import SCALED, rescale

BOTH = (0, 1)
BY_HAND = "Without DDP, or for a shard"
SKETCH = [1.0, -2.0, 0.5, 3.0, 2.0]


def shards(how, *names, **fields):
    return Followed(shards=[HandShards(how=how, ranks=BOTH, names=[*names], **fields)])


def own(run, name, start="other"):
    """Rank 1 has its own gradients and weights."""
    run.change(BeforeUpdate, name, step=0, start="same").change(BeforeUpdate, name, rank=1, step=0, start=start)
    run.change(BeforeUpdate, name, rank=1, step=[1, 2, 3], swept="own").change(AfterUpdate, name, rank=1, weights="own")
    run.change(Gradient, name, rank=1, fingerprint="own").change(FinalParameter, name, rank=1, weights="own")
    return run.drop(Reduction, name=name)


def table_outside_ddp(start="other"):
    return own(ddp(script=True).change(Wrapping, carried=[WEIGHT, BIAS]), TABLE, start)


def exchanged(returned, checksum=7):
    def side(sketch, checksum):
        return [ExchangedTensor(size=8, dtype="float32", checksum=checksum, gradient=sketch, parameters=[TABLE])]

    event = Exchanged(ranks=BOTH, index=0, inputs=side(returned, 7), outputs=side(SKETCH, checksum))
    return table_outside_ddp().add(shards("all-to-all", TABLE)).add(event, step=1)


@pair(Found("step.unsynchronised", TABLE, 0, [1], says="starts from other weights"))
def test_a_copy_is_reported_however_it_starts(faulty):
    return table_outside_ddp().add(Followed(copies=[TABLE]) if faulty else shards("all-to-all", TABLE))


@pair(Found("step.unsynchronised", TABLE, 0, [1], severity="error"))
def test_shards_may_start_equal(faulty):
    return table_outside_ddp("same").add(Followed(copies=[TABLE]) if faulty else shards("all-to-all", TABLE))


def test_a_parameter_that_no_backward_pass_showed_is_not_checked():
    expect(report := table_outside_ddp().judge())
    assert "nothing shows that other ranks hold copies" in skipped(report, "step")


@pair(Found("data.same-samples", None, 0, [0, 1], severity="error"))
def test_replicas_that_send_each_other_tensors_are_no_pipeline(faulty):
    run = ddp().add(ModelParallel(how="pipeline", ranks=BOTH))
    return same_batches(run) if faulty else run


@pair(Found("step.unsynchronised", TABLE, 0, [1], remedy="Between pipeline stages"))
def test_stages_tie_only_a_table(faulty):
    followed = Followed(copies=[TABLE], tables=[TABLE] * faulty)
    return own(unwrapped(), TABLE, "same").add(followed, ModelParallel(how="pipeline", ranks=BOTH))


@pair(Found("step.unsynchronised", TABLE, 0, [1], remedy="Between pipeline stages", says=f"tied to {WEIGHT}"))
def test_stages_tie_a_table_under_another_name(faulty):
    run = unwrapped().drop(Reduced).add(ModelParallel(how="pipeline", ranks=BOTH))
    run.add(Followed(copies=[TABLE], tables=[TABLE]), rank=0).add(Followed(copies=[WEIGHT]), rank=1)
    return run.change(BeforeUpdate, WEIGHT, rank=1, step=0, start=f"{TABLE} after 0" if faulty else "its own")


@pair(Found("step.unsynchronised", TABLE, 0, [1], remedy=BY_HAND))
def test_copies_that_meet_at_new_weights_were_averaged(faulty):
    run = own(unwrapped(), TABLE, "same").add(Followed(copies=[TABLE]))
    return run.change(BeforeUpdate, TABLE, step=2, swept=f"{TABLE} after 2" if faulty else "their mean")


@pair(Found("reduction.not-the-transpose", TABLE, 1, [0, 1], says="does not return"))
def test_an_all_to_all_returns_gradients_to_other_places(faulty):
    return exchanged([3.0, 0.5, -2.0, 1.0, 2.0] if faulty else SKETCH)


@pair(Found("reduction.not-the-transpose", TABLE, 1, severity="warning", says="by 2."))
def test_an_all_to_all_may_average_gradients(faulty):
    return exchanged([each * (2 if faulty else 0.5) for each in SKETCH])


def test_a_function_that_changes_the_values_is_not_checked():
    expect(report := exchanged([3.0, 0.5, -2.0, 1.0, 2.0], checksum=8).judge())
    assert "also compute" in skipped(report, "reduction")


@pair(Found("step.skipped", TABLE, 2, [1]))
def test_a_rank_skips_the_update_of_its_shard(faulty):
    run = table_outside_ddp().add(shards("all-to-all", TABLE))
    return run.drop(Updating, name="SparseAdam", rank=1 if faulty else None, step=2).drop(
        AfterUpdate, name=TABLE, rank=1 if faulty else None, step=2
    )


def tensor_parallel(**fields):
    run = own(unwrapped(), WEIGHT).add(shards("tensor", WEIGHT, same_input=True, **fields))
    for step in range(4):
        run.change(Fed, step=step, inputs=f"batch {step}")
    return run.drop(Reduced)


@pair(Found("step.shards-averaged", TABLE, 0, [0, 1], "warning", "Behind an all-to-all"))
def test_ddp_averages_a_table_behind_an_all_to_all(faulty):
    return (ddp(script=True) if faulty else table_outside_ddp()).add(shards("all-to-all", TABLE))


@pair(Found("step.lost-on-resume", TABLE, 2, [1], remedy="If ranks load the same part"))
def test_all_ranks_load_the_first_ones_shard(faulty):
    run = table_outside_ddp().add(shards("all-to-all", TABLE))
    run.add(Restored(what="weights", names=[TABLE]), step=1, after=Updated)
    return run.change(BeforeUpdate, TABLE, rank=1, step=2, swept=f"{TABLE} after 2" if faulty else "own")


@pair(Found(SCALED, WEIGHT, 1, [0, 1], "warning", "With stages, or shards made by hand"))
def test_a_shard_is_clipped_by_its_own_norm(faulty):
    run = own(unwrapped(), WEIGHT).add(shards("all-to-all", WEIGHT))
    return rescale(run, {WEIGHT: 0.5}, {WEIGHT: 0.4 if faulty else 0.5})


def test_a_whole_table_may_be_clipped_by_its_own_norm():
    followed = shards("all-to-all", TABLE)
    followed.tables = [TABLE]
    expect(rescale(table_outside_ddp().add(followed), {TABLE: 0.5}, {TABLE: 0.4}).judge())


@pair(Found("reduction.partial-gradient", WEIGHT, 0, [1]))
def test_the_gradient_of_a_sum_differs(faulty):
    run = tensor_parallel().add(SumGradient(ranks=BOTH, dtype="float32", sketch=SKETCH, parameters=[WEIGHT]))
    return run.change(SumGradient, rank=1, sketch=[SKETCH[0] + (0.1 if faulty else 1e-6), *SKETCH[1:]])


@pair(Found("data.inputs-differ", None, 2, [1]))
def test_a_tensor_parallel_group_needs_one_batch(faulty):
    return tensor_parallel(closed=True).change(Fed, rank=1 if faulty else None, step=2, inputs="another")


@pair(Found("step.shards-averaged", WEIGHT, 0, [0, 1]))
def test_ddp_spans_a_tensor_parallel_group(faulty):
    run = ddp(script=True).add(shards("tensor", WEIGHT, same_input=True, closed=True))
    return run.change(Reduction, WEIGHT, local=SKETCH, reduced=SKETCH) if faulty else run
