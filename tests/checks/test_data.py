"""The data family on built journals: does each rank get its own samples, and each epoch its own order?"""

from rig.store.events import Fed, Reduction, Shuffled, Wrapping
from tests.checks.pairs import Found, pair
from tests.checks.stored import PARAMETERS, ddp, single


def same_batches(run, ranks=None, steps=range(4), gradients=True):
    for step in steps:
        run.change(Fed, rank=ranks, step=step, inputs=f"batch {step}")
        for name in PARAMETERS if gradients else ():  # their mean stays what it was
            sharing = run.find(Reduction, name, rank=ranks, step=step)
            mean = [sum(column) / len(sharing) for column in zip(*(each.local for each in sharing), strict=True)]
            run.change(Reduction, name, rank=ranks, step=step, local=mean)
    return run


@pair(Found("data.same-samples", None, 0, [0, 1], severity="error"))
def test_all_ranks_get_the_same_batch_at_every_step(faulty):
    return same_batches(ddp(), steps=range(4 if faulty else 3))


@pair(Found("data.same-samples", None, 0, [0, 2], severity="error"), leads_to=["data.same-samples"])
def test_batches_are_sharded_by_local_rank(faulty):
    run = same_batches(ddp(ranks=4), [0, 2], gradients=faulty)
    same_batches(run, [1, 3], gradients=faulty)
    for event in run.find(Fed, rank=[1, 3]):
        event.inputs += " again"
    return run


@pair(Found("data.same-samples", None, 0, [0, 1]))
def test_equal_inputs_with_different_gradients_count_only_under_dropout(faulty):
    """Each rank may take its own part of the outputs for one graph."""
    return same_batches(ddp(), gradients=False).change(Fed, random=faulty)


@pair(Found("data.same-samples", severity="error"))
def test_one_input_that_never_changes_is_a_whole_graph(faulty):
    run = same_batches(ddp())
    return run if faulty else run.change(Fed, inputs="the graph")


def epochs(run, first, second, **fields):
    shuffled = {"sampler": 0, "size": 100, "head": [4, 2, 7, 1], **fields}
    return run.add(Shuffled(**shuffled | first), step=0).add(Shuffled(**shuffled | second), step=2)


@pair(Found("data.repeated-shuffle", None, 2, [0, 1], severity="error"))
def test_set_epoch_is_never_called(faulty):
    return epochs(ddp(), {"seed": 0}, {"seed": 0 if faulty else 1}, shard=(0, 2))


@pair(Found("data.repeated-shuffle", None, 2, [0]))
def test_a_sampler_is_seeded_again_in_each_epoch(faulty):
    return epochs(single(), {}, {} if faulty else {"head": [4, 2, 7, 3]})


@pair(Found("data.repeated-shuffle"))
def test_fewer_than_eight_samples_may_repeat_their_order_by_chance(faulty):
    return epochs(single(), {}, {}, size=8 if faulty else 7)


@pair(Found("data.repeated-shuffle", severity="error"))
def test_a_new_model_may_begin_with_the_same_order(faulty):
    run = epochs(ddp(script=True), {}, {}, seed=0)
    return run if faulty else run.add(run.find(Wrapping)[0], step=1)


@pair(Found("data.overlapping-shards", None, 0, [2], severity="error"))
def test_one_ranks_sampler_has_another_seed(faulty):
    run = ddp(ranks=3)
    for rank in range(3):
        seed = int(faulty and rank == 2)
        run.add(Shuffled(sampler=0, size=100, head=[rank], shard=(rank, 3), seed=seed), rank=rank)
    return run


@pair(Found("data.repeated-batches", None, 1, [0], says="2 steps"))
def test_every_batch_comes_twice_in_a_row(faulty):
    run = single(steps=6)
    for step, batch in enumerate("aabbcc" if faulty else "aabccd"):
        run.change(Fed, step=step, inputs=batch)
    return run
