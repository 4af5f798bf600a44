"""The gradient family on built journals. Its codes that explain an exception are in test_crashes.py."""

from rig.store.events import (
    AfterUpdate,
    BeforeUpdate,
    Final,
    FinalParameter,
    Gradient,
    InvalidSparse,
    Loss,
    OutOfRange,
    Overflowed,
    Replicated,
    Resized,
    StillScaled,
    TensorInfo,
    Updated,
    Updating,
)
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import BIAS, TABLE, WEIGHT, ddp, dp, single


@pair(Found("gradient.activation-resized", "pad", 1, [1], says="[12, 3] to [12, 4]"))
def test_an_activation_is_resized_through_data(faulty):
    return ddp().add(*[Resized(module="pad", before=(12, 3), after=(12, 4))] * faulty, rank=1, step=1)


@pair(Found("gradient.mismatch", WEIGHT, 2, [0], says="shape [1, 1] against [1, 4]"))
def test_a_gradient_has_another_shape(faulty):
    return single().change(Gradient, WEIGHT, step=2, mismatch="shape [1, 1] against [1, 4]" if faulty else None)


@pair(Found("gradient.invalid-sparse", "adj", 1, [0, 1], says="not sorted"))
def test_a_sparse_tensor_is_invalid(faulty):
    run = ddp().add_tensor("adj", "attribute", layout="COO")
    return run.add(*[InvalidSparse(name="adj", problem="its indices are not sorted")] * faulty, step=[1, 2])


def test_an_invalid_tensor_gets_its_name_and_the_line_that_built_it():
    built, used = (
        InvalidSparse(name=None, problem="unsorted", where="a.py:3"),
        InvalidSparse(name="adj", problem="unsorted"),
    )
    report = single().add(built, used).judge()
    expect(report, Found("gradient.invalid-sparse", "adj"))
    assert report.findings[0].where == "a.py:3"


@pair(Found("gradient.id-out-of-range", TABLE, 1, [1], says="0 to 29"))
def test_a_hook_saw_an_id_outside_the_table(faulty):
    return ddp().add(*[OutOfRange(name=TABLE, id=30, rows=30)] * faulty, rank=1, step=1)


@pair(Found("gradient.non-finite", TABLE, 1, [0, 1]), leads_to=["gradient.non-finite", "step.non-finite"])
def test_a_gradient_is_not_finite(faulty):
    peak = None if faulty else 3e38
    run = ddp().change(Gradient, TABLE, step=1, peak=peak).change(Gradient, step=[2, 3], peak=peak)
    return run.change(AfterUpdate, TABLE, step=[1, 2, 3], finite=not faulty)


@pair(Found("gradient.non-finite", None, 2, [0]))
def test_the_last_two_losses_are_not_finite(faulty):
    return single().change(Loss, step=[2, 3] if faulty else [0, 1, 3], value=None)


def overflowing(steps):
    return ddp(steps=7).add(Overflowed(), step=steps, after=Updated).drop(Updating, Updated, step=steps)


@pair(Found("gradient.non-finite", None, 3, [0, 1]))
def test_the_scaler_skips_the_last_four_updates(faulty):
    return overflowing(range(3 if faulty else 4, 7))


def test_the_scaler_may_skip_many_updates_while_it_finds_its_range():
    report = overflowing(range(5)).judge()
    expect(report)
    assert "5 updates" in skipped(report, "gradient")


@pair(Found("gradient.still-scaled", None, 1, [0], says="65536", severity="error"))
def test_scaled_gradients_are_clipped(faulty):
    return single().add(*[StillScaled(how="clipped", name=None, scale=65536.0)] * faulty, step=1)


@pair(Found("gradient.stale", TABLE, 1, [0, 1]), leads_to=["gradient.stale"])
def test_gradients_are_never_cleared(faulty):
    return ddp().change(Gradient, step=[1, 2, 3], stale=faulty)


@pair(Found("gradient.stale", BIAS, 2, [0]))
def test_a_gradient_is_applied_again_without_a_backward_pass(faulty):
    """In the near miss, backward happens to give the same gradient twice."""
    return single().change(Gradient, BIAS, fingerprint="same").change(BeforeUpdate, BIAS, step=2, again=faulty)


@pair(Found("gradient.stale", BIAS, 2, [0]))
def test_a_zero_gradient_may_be_applied_again(faulty):
    run = single().change(Gradient, BIAS, step=[1, 2], fingerprint="same", peak=0.5 * faulty)
    return run.change(BeforeUpdate, BIAS, step=2, again=True)


@pair(Found("gradient.unreached", BIAS, None, []))
def test_no_gradient_reaches_a_trainable_parameter(faulty):
    run = single().change(BeforeUpdate, BIAS, gradient=None)
    return run.change(FinalParameter, BIAS, reached=False, applied=False, trainable=faulty)


@pair(Found("gradient.unreached", "teacher.weight"))
def test_a_second_model_in_no_optimizer_needs_no_gradients(faulty):
    run = single().add_tensor("teacher.weight", "parameter", trainable=True, model=int(not faulty))
    run.find(Final)[0].parameters.append(FinalParameter(name="teacher.weight", weights="same"))
    return run


@pair(
    Found("gradient.unreached", BIAS, 3, [1], severity="error", remedy="Under DDP"),
    leads_to=["step.gradients-differ"],
)
def test_ddp_still_waits_for_a_gradient_at_the_update(faulty):
    run = ddp().change(Updating, rank=1, step=3, unfinished=[BIAS] * faulty)
    return run.change(Gradient, WEIGHT, rank=1 if faulty else None, step=3, fingerprint="local")


@pair(
    Found("gradient.sparse-unused", TABLE, 3, [1]),
    otherwise=[Found("gradient.unreached", TABLE, severity="error", remedy="Under DDP")],
)
def test_ddp_still_waits_for_a_sparse_table(faulty):
    return ddp().change(Updating, rank=1, step=3, unfinished=[TABLE]).change(TensorInfo, TABLE, sparse_table=faulty)


@pair(
    Found("gradient.sparse-unused", TABLE, 2, [1], severity="warning"),
    otherwise=[Found("gradient.turned-dense", TABLE, 2)],
)
def test_a_replica_that_skips_a_table_makes_its_gradient_dense(faulty):
    run = dp().change(Gradient, TABLE, step=2, layout="dense")
    return run.change(Replicated, step=2, skipped_tables={TABLE: [1]} if faulty else {})


@pair(Found("gradient.turned-dense", TABLE, 0, [0], says="tied to decoder.weight"))
def test_a_tied_sparse_table_has_a_dense_gradient(faulty):
    run = single().change(Gradient, TABLE, layout="dense")
    return run.change(TensorInfo, TABLE, aliases=("decoder.weight",), sparse_table=faulty)


@pair(Found("gradient.all-zero", BIAS, None, []))
def test_a_gradient_is_zero_at_every_step(faulty):
    return ddp().change(Gradient, BIAS, step=range(4 if faulty else 3), peak=0.0)


@pair(Found("gradient.all-zero", BIAS))
def test_zero_at_the_checked_steps_says_nothing_of_the_others(faulty):
    return ddp(script=True, every=1 if faulty else 10).change(Gradient, BIAS, peak=0.0)


@pair(Found("gradient.discarded", BIAS, None, []))
def test_a_gradient_is_always_cleared_before_the_update(faulty):
    run = single().change(BeforeUpdate, BIAS, step=range(4 if faulty else 3), gradient=None)
    return run.change(FinalParameter, BIAS, applied=not faulty)


@pair(
    Found("gradient.discarded", TABLE, severity="error"),
    leads_to=["gradient.discarded"],
    otherwise=[Found("gradient.discarded", TABLE), Found("gradient.discarded", WEIGHT)],
)
def test_it_is_an_error_if_all_gradients_of_a_model_are_cleared(faulty):
    run = single()
    for name in [TABLE, WEIGHT, *[BIAS] * faulty]:
        run.change(BeforeUpdate, name, gradient=None).change(FinalParameter, name, applied=False)
    return run
