"""The inputs of a tensor-parallel group, on built journals."""

from rig.store.events import Fed, Gradient, ModelParallel, ReplicatedInput
from tests.checks.pairs import Found, pair
from tests.checks.stored import BIAS, ddp
from tests.checks.test_data import same_batches

SKETCH = [1.0, -2.0, 0.5, 3.0, 2.0]


def parallel(run, **fields):
    value = ReplicatedInput(ranks=(0, 1), shape=(8, 4), **{"dtype": "float32", "sketch": SKETCH} | fields)
    return run.add(ModelParallel(how="tensor", ranks=(0, 1))).add(value, step=range(4))


@pair(Found("data.inputs-differ", None, 1, [1]), leads_to=["step.gradients-differ"])
def test_an_input_differs_by_more_than_rounding(faulty):
    run = parallel(ddp()).change(ReplicatedInput, rank=1, step=1, sketch=[1.01 if faulty else 1.00001, *SKETCH[1:]])
    return run.change(Gradient, BIAS, rank=1, step=1, fingerprint="other") if faulty else run


@pair(Found("data.inputs-differ", None, 0, [1], remedy="If the batches match"))
def test_ids_differ_although_the_batches_match(faulty):
    run = parallel(same_batches(ddp()), dtype="int64", sketch=None, fingerprint="ids")
    return run.change(ReplicatedInput, rank=1, fingerprint="other ids" if faulty else "ids")


@pair(Found("data.inputs-differ"))
def test_a_mask_of_infinities_is_on_one_rank_only(faulty):
    return parallel(ddp()).change(ReplicatedInput, rank=1 if faulty else None, sketch=[None] * 5)


@pair(Found("data.same-samples", None, 0, [0, 1, 2, 3], severity="error"))
def test_only_the_ranks_of_one_group_may_share_a_batch(faulty):
    run = same_batches(ddp(ranks=4))
    for group in ((0, 1), (2, 3)):
        run.add(ModelParallel(how="tensor", ranks=group), rank=group)
    for event in () if faulty else run.find(Fed, rank=[2, 3]):
        event.inputs += " again"
    return run


@pair(Found("data.inputs-differ", None, 0, [1], severity="warning"))
def test_compiled_layers_leave_only_the_batches_to_compare(faulty):
    run = ddp().add(ModelParallel(how="tensor", ranks=(0, 1), compiled=True))
    return run if faulty else same_batches(run)
