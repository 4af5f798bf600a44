"""Saves and loads, on built journals."""

from msgspec import structs

from rig.store.events import (
    AfterUpdate,
    BeforeUpdate,
    Checkpoint,
    Held,
    Restored,
    Unconsolidated,
    Updated,
    Value,
)
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import BIAS, PARAMETERS, SHAPES, TABLE, WEIGHT, ddp, single
from tests.checks.test_shards import sharded

SAVE, RESUME = "step.lost-on-save", "step.lost-on-resume"
WHOLE, OTHER = [3.0, 1.0, -2.0, 4.0, 5.0], [1.0, 1.0, 1.0, 1.0, 1.0]
HALVES = [1.0, 2.0, -3.0, 1.0, 3.0], [2.0, -1.0, 1.0, 3.0, 4.0]
STATE = Restored(what="state", names=[*PARAMETERS])


def whole(sketch=WHOLE, **fields):
    return Value(**{"key": f"model.{TABLE}", "shape": (30, 4), "size": 120, "sketch": sketch} | fields)


def half(rank, **fields):
    return whole(HALVES[rank], part=f"half {rank}", size=60, **fields)


def checkpoint(how, *values, **fields):
    return Checkpoint(how=how, path="last", ranks=(0, 1), values=[*values], **fields)


@pair(Found(SAVE, TABLE, 1, [0, 1], says="keeps only one"))
def test_shards_are_saved_as_plain_tensors(faulty):
    run = sharded()
    for rank in (0, 1):
        value = structs.replace(half(rank), part="", shape=(15, 4)) if faulty else half(rank)
        run.add(checkpoint("saved", value), rank=rank, step=1)
    return run


@pair(Found(SAVE, "adam.state.0.exp_avg"))
def test_only_what_is_trained_must_not_differ_under_one_key(faulty):
    run, key = ddp(), "adam.state.0.exp_avg" if faulty else "model.norm.running_mean"
    for rank, sketch in enumerate((WHOLE, OTHER)):
        run.add(checkpoint("saved", whole(sketch, key=key), optimizer=True), rank=rank)
    return run


@pair(Found(SAVE, TABLE, remedy="If the state is empty"))
def test_the_optimizers_dict_is_from_before_training(faulty):
    return ddp().add(checkpoint("saved", whole(), optimizer=True, with_state=TABLE if faulty else None))


@pair(Found(SAVE, BIAS, 2, [0], remedy="With ZeroRedundancyOptimizer", says="2 updates ago"))
def test_zeros_state_is_not_consolidated(faulty):
    return ddp().add(*[Unconsolidated(updates=2, name=BIAS)] * faulty, rank=0, step=2)


@pair(Found(RESUME, TABLE, 2, says="than this run saved"))
def test_two_ranks_save_and_one_loads(faulty):
    run = sharded()
    for rank in (0, 1):
        run.add(checkpoint("saved", half(rank, name=TABLE)), rank=rank, step=1, after=Updated)
    loaded = whole([3.001 if faulty else 3.00001, *WHOLE[1:]])
    return run.add(structs.replace(checkpoint("loaded", loaded), ranks=(0,)), rank=0, step=2)


@pair(Found(RESUME, TABLE, 0, [0, 1], remedy="With dcp.load", says="read into copies"))
def test_whole_tensors_are_read_and_never_reach_the_shards(faulty):
    run = sharded()
    for rank in (0, 1):
        held = half(0 if faulty else rank, name=TABLE)
        run.add(checkpoint("loaded", whole()), STATE, Held(values=[structs.replace(held, part=f"{rank}")]), rank=rank)
    return run


@pair(Found(RESUME, TABLE, remedy="With dcp.load"))
def test_an_average_of_the_weights_is_read_too(faulty):
    loaded = checkpoint("loaded", whole(OTHER, key=f"ema.{TABLE}"), *[whole()] * (not faulty))
    return ddp().add(loaded, STATE, Held(values=[whole(name=TABLE)]))


def test_parts_that_do_not_cover_a_tensor_are_not_compared():
    report = ddp().add(checkpoint("loaded", whole()), STATE, Held(values=[half(0, name=TABLE)])).judge()
    expect(report)
    assert "some tensors of a checkpoint" in skipped(report, "step")


@pair(Found(RESUME, TABLE, remedy="If keys do not match", says=f"no weights at all. The checkpoint has {TABLE} under"))
def test_every_key_has_a_prefix(faulty):
    """In the near miss, the script tries again without the prefix."""
    first = Restored(what="weights", names=[], missing=SHAPES, unused={f"_orig_mod.{k}": v for k, v in SHAPES.items()})
    return single(script=True).add(first, *[Restored(what="weights", names=[*PARAMETERS])] * (not faulty), Held())


@pair(Found(RESUME, WEIGHT, severity="warning", remedy="If keys do not match"))
def test_a_head_is_left_out_of_a_resume_and_not_of_fine_tuning(faulty):
    load = Restored(what="weights", names=[TABLE], missing={WEIGHT: (1, 4)}, unused={"classifier.weight": (1, 4)})
    return single(script=True).add(load, *[STATE] * faulty, Held())


@pair(Found(RESUME, TABLE, severity="warning"))
def test_the_state_is_still_what_torch_made_up(faulty):
    held = Held(placeholders=[TABLE] * faulty)
    return single(script=True).add(Restored(what="weights", names=[*PARAMETERS]), STATE, held)


@pair(Found(RESUME, TABLE, ranks=[1], remedy="If ranks load the same part"))
def test_all_ranks_load_one_ranks_state(faulty):
    return (sharded() if faulty else ddp()).add(structs.replace(STATE, fingerprint="rank 0's"))


@pair(Found(RESUME, BIAS, 0, [1], severity="warning"))
def test_only_rank_0_loads_zeros_state(faulty):
    run = ddp().change(AfterUpdate, BIAS, owner=1).change(AfterUpdate, BIAS, rank=0, state={})
    run.change(BeforeUpdate, BIAS, rank=0, fresh=True).change(BeforeUpdate, BIAS, rank=1, step=0, fresh=faulty)
    return run.add(Restored(what="weights", names=[*PARAMETERS]), STATE, rank=0)
