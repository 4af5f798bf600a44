"""What must hold between the shards of a parameter, on built journals."""

from rig.store import events as e
from rig.store.events import (
    BeforeUpdate,
    Inventory,
    Packed,
    Reduced,
    Reduction,
    Rescaled,
    Sharding,
    TensorInfo,
    Wrapping,
)
from tests.checks.pairs import Found, expect, pair
from tests.checks.stored import BIAS, SHAPES, TABLE, WEIGHT, ddp

SCALED = "step.shards-scaled-unequally"
SKETCH = [1.0, -2.0, 0.5, 3.0, 2.0]


def sharded(ranks=2, **plan):
    """Each rank has a range of every flattened parameter, as under FSDP1. The bias is on rank 0 alone."""
    run = ddp(ranks, script=True, **plan).drop(Wrapping).change(Reduced, by="FSDP")
    for rank in range(ranks):
        boxes = dict.fromkeys(SHAPES, (((rank, rank + 1),),)) | ({BIAS: ((),)} if rank else {})
        sharding = Sharding(by="FSDP", ranks=tuple(range(ranks)), replicas=(rank,), boxes=boxes, flat=True)
        run.change(Inventory, rank=rank, shardings=[sharding])
    return run


def rescale(run, *by_rank, dtype="float32"):
    """Each of `by_rank` has a factor, or a sketch, for each name."""
    for rank, factors in enumerate(by_rank):
        after = {name: each if isinstance(each, list) else [each * n for n in SKETCH] for name, each in factors.items()}
        gradients = [Reduction(name=name, local=SKETCH, reduced=after[name], size=4, dtype=dtype) for name in after]
        run.add(Rescaled(gradients=gradients), rank=rank, step=1, after=Reduced)
    return run


def both(factor):
    return {TABLE: factor, WEIGHT: factor}


@pair(Found(SCALED, TABLE, 1, [0, 1], says="0.5 on rank 0, and 0.501 on rank 1"))
def test_each_rank_clips_by_its_own_norm(faulty):
    return rescale(sharded(), both(0.5), both(0.501 if faulty else 0.50001))


@pair(Found(SCALED, TABLE, 1, [0, 1]))
def test_bf16_rounds_the_factor(faulty):
    return rescale(sharded(), both(0.5), both(0.6 if faulty else 0.505), dtype="bfloat16")


@pair(Found(SCALED, TABLE, 1, [0, 1]))
def test_rounding_explains_the_factor_of_projections_that_are_small_by_chance(faulty):
    run, norm = rescale(sharded(), both(0.5), both(0.55), dtype="bfloat16"), 2.0 if faulty else 100.0
    for each in run.find(Rescaled, rank=1)[0].gradients:
        each.local, each.reduced = [*each.local[:-1], norm], [*each.reduced[:-1], norm * (0.55 if faulty else 0.5)]
    return run


@pair(Found(SCALED, TABLE, 1, [0, 1]))
def test_the_ranks_hold_no_parameter_in_common(faulty):
    return rescale(sharded(), {TABLE: 0.5, BIAS: 0.5}, {WEIGHT: 0.4 if faulty else 0.5})


@pair(Found(SCALED, TABLE, 1), otherwise=[Found(SCALED, TABLE, severity="warning")])
def test_a_rank_holds_only_a_part_of_one_table(faulty):
    """If the other rank has changed nothing, one row may have been clipped."""
    return rescale(sharded(), {TABLE: 0.5}, both(0.4 if faulty else 1.0))


@pair(Found(SCALED, TABLE, 1, [0, 1], severity="warning"))
def test_each_parameter_has_its_own_factor(faulty):
    return rescale(sharded(), {TABLE: 0.5, WEIGHT: 0.2}, {TABLE: 0.4 if faulty else 0.5, WEIGHT: 0.2})


@pair(Found(SCALED, TABLE))
def test_clipping_by_value_is_no_factor(faulty):
    return rescale(sharded(), both(0.5), both(0.4 if faulty else [1.0, -1.0, 0.5, 1.0, 1.0]))


@pair(Found("step.shapes-differ", TABLE, ranks=[2], says="[29, 4] on rank 2, and [30, 4] on ranks 0, 1"))
def test_one_rank_has_another_whole_shape(faulty):
    return sharded(3).change(TensorInfo, TABLE, rank=2 if faulty else None, shape=(29, 4))


@pair(Found("reduction.too-late", WEIGHT, 1, [0, 1]))
def test_the_last_micro_batch_was_not_reduced(faulty):
    return sharded().change(BeforeUpdate, WEIGHT, step=1, unreduced=faulty)


def test_a_script_gets_the_name_of_its_strategy():
    assert sharded().judge().run.strategy == "fsdp"


@pair(Found("step.old-weights", WEIGHT, 1, [0, 1]))
def test_the_root_stays_gathered(faulty):
    return sharded().add(*[e.OldWeights(name=WEIGHT)] * faulty, step=1)


@pair(Found("gradient.stale", WEIGHT, 1, severity="warning", remedy="With FSDP2"))
def test_zero_grad_leaves_an_unreduced_gradient(faulty):
    return sharded().add(*[e.Uncleared(name=WEIGHT)] * faulty, step=1)


@pair(Found("step.weights-differ", WEIGHT, 0, [1], severity="warning", remedy="With shards"))
def test_one_rank_loads_weights_before_sharding(faulty):
    """In the near miss, the script has broadcast them."""
    run = sharded().add(e.Slicing(ranks=(0, 1), fingerprint="loaded"))
    run.add(e.Restored(what="weights", names=[WEIGHT]), rank=0, after=Inventory)
    return run.change(e.Slicing, rank=1, fingerprint="random" if faulty else "loaded")


def test_one_rank_may_load_a_model_that_is_not_sharded():
    run = sharded().add(e.Slicing(ranks=(0, 1), fingerprint="random")).change(e.Slicing, rank=1, fingerprint="other")
    expect(run.add(e.Restored(what="weights", names=["scorer.weight"]), rank=0, after=Inventory).judge())


@pair(Found("step.unsynchronised", WEIGHT, 1, [2], remedy="With a device mesh"))
def test_two_meshes_hold_the_same_shards(faulty):
    """In the near miss, the script averages the gradients between them."""
    run = sharded(4).drop(Reduced)
    for rank in range(4):
        boxes, ranks = dict.fromkeys(SHAPES, (((rank % 2, rank % 2 + 1),),)), (0, 1) if rank < 2 else (2, 3)
        sharding = Sharding(by="FSDP", ranks=ranks, replicas=(rank,), boxes=boxes, flat=True)
        run.change(Inventory, rank=rank, shardings=[sharding])
    return run.change(e.Gradient, WEIGHT, rank=[2, 3] if faulty else None, step=1, fingerprint="other")


def second_model(run, is_new):
    return run.change(e.Updating, first_updates=3).change(e.Updating, step=[2, 3], first_updates=3 + 3 * is_new)


@pair(Found("data.repeated-noise", None, 2))
def test_a_second_sharded_model_may_begin_from_the_same_seed(faulty):
    run = second_model(sharded(), not faulty)
    for rank in range(2):
        for fed in run.find(e.Fed, rank=rank):
            fed.generators, fed.random = f"{rank} {fed.step % 2}", True
    return run


@pair(Found("data.repeated-shuffle", None, 2, severity="error"))
def test_a_second_sharded_model_may_begin_with_the_same_order(faulty):
    shuffled = e.Shuffled(sampler=0, size=100, head=[4, 2, 7, 1], shard=(0, 2), seed=0)
    return second_model(sharded(), not faulty).add(shuffled, step=[0, 2])


@pair(Found("step.eval-mode", None, 2))
def test_a_second_sharded_model_may_train_in_eval_mode(faulty):
    run = second_model(sharded(), not faulty)
    return run.change(e.Fed, step=[0, 1], random=True).change(e.Fed, step=[2, 3], eval_mode=True)


def packed(run, *by_rank, ranks=(0, 1)):
    for rank, packs in zip(ranks, by_rank, strict=True):
        run.add(*(Packed(group=str(ranks), names=names) for names in packs), rank=rank, step=2)
    return run


@pair(Found("reduction.different-parameters", WEIGHT, 2, [1], says=f"sent {BIAS}, where rank 0 sent {WEIGHT}"))
def test_the_ranks_took_different_branches(faulty):
    return packed(sharded(), [[TABLE, WEIGHT]], [[TABLE, BIAS if faulty else WEIGHT]])


@pair(Found("reduction.different-parameters", WEIGHT, 2, [1]))
def test_the_ranks_reduce_their_units_in_another_order(faulty):
    return packed(sharded(), [[WEIGHT], [TABLE]], [[WEIGHT], [TABLE]][:: -1 if faulty else 1])


@pair(Found("reduction.different-parameters", TABLE, 2, [3]))
def test_only_the_ranks_of_one_group_are_compared(faulty):
    run = packed(sharded(4), [[WEIGHT]], [[WEIGHT]])
    return packed(run, [[TABLE]], [[WEIGHT if faulty else TABLE]], ranks=(2, 3))
