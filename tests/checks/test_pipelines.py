"""The stages of a pipeline, on built journals. Both stages use the same names."""

from rig.store import events as e
from tests.checks.pairs import Found, pair
from tests.checks.stored import BIAS, PARAMETERS, TABLE, unwrapped
from tests.checks.test_shards import SCALED, SKETCH, both, rescale


def staged():
    run = unwrapped().add(e.ModelParallel(how="pipeline", ranks=(0, 1)))
    for rank in (0, 1):
        run.add(e.Staged(stages=(rank,), names=[*PARAMETERS]), rank=rank)
    return run.change(e.Gradient, rank=1, fingerprint="its own").change(e.AfterUpdate, rank=1, weights="its own")


@pair(Found("gradient.divided-again", TABLE, 1, [0]))
def test_gradients_are_accumulated_over_calls_of_the_schedule(faulty):
    """In the near miss, no update applies them."""
    return staged().add(e.DividedAgain(name=TABLE if faulty else "other", divisor=4), rank=0, step=1)


@pair(Found(SCALED, None, 1, [0, 1], severity="warning", remedy="With stages, or shards made by hand"))
def test_each_stage_clips_by_its_own_norm(faulty):
    return rescale(staged(), both(0.5), both(0.4 if faulty else 0.5))


def by_hand(*factors, relayed=()):
    run = unwrapped().add(e.ModelParallel(how="pipeline", ranks=(0, 1)))
    for rank, (of, norm) in enumerate(zip(("output", "input"), relayed, strict=False)):
        run.add(e.Relayed(of=of, sketch=[norm * each for each in SKETCH]), rank=rank, step=1)
    run.change(e.Gradient, rank=1, fingerprint="its own").change(e.AfterUpdate, rank=1, weights="its own")
    return rescale(run, *map(both, factors))


UNSCALED = Found(SCALED, None, 1, [0, 1], severity="warning", remedy="With stages that unscale")


@pair(UNSCALED)
def test_stages_by_hand_have_different_loss_scales(faulty):
    """In the near miss, the last stage may have sent an unscaled gradient."""
    return by_hand(1 / 128 if faulty else 1, 1 / 256)


@pair(UNSCALED)
def test_the_first_stage_does_not_unscale_what_it_gets(faulty):
    return by_hand(1, 1 / 256, relayed=(256 if faulty else 1, 256))


@pair(Found("step.hyperparameters-differ", None, 2, [1], severity="warning", says="0.02 to 0.02 on rank 1"))
def test_only_one_stage_steps_its_scheduler(faulty):
    run = staged().change(e.Updating, rank=1, groups=[{"lr": "0.02"}])
    run.change(e.Updating, rank=0, step=[2, 3], groups=[{"lr": "0.005"}])
    return run if faulty else run.change(e.Updating, rank=1, step=[2, 3], groups=[{"lr": "0.01"}])


@pair(Found("data.inputs-differ", None, 0, [1], remedy="In a pipeline"))
def test_the_stages_split_the_data_between_them(faulty):
    run = staged().add(e.Shuffled(sampler=1, size=8, head=[3, 1], shard=(0, 2), seed=0))
    return run.change(e.Shuffled, rank=1, head=[4, 0], shard=(1, 2)) if faulty else run


@pair(Found("gradient.unreached", BIAS, says="of pipeline stage 1"))
def test_another_stages_gradient_does_not_count(faulty):
    """In the near miss, the rank only keeps the other stage's layer."""
    run = staged().change(e.FinalParameter, BIAS, rank=1, reached=False)
    return run if faulty else run.change(e.Staged, rank=1, names=[TABLE])


@pair(Found("step.not-optimized", BIAS, ranks=[1]))
def test_another_stages_optimizer_does_not_count(faulty):
    return staged().change(e.FinalParameter, BIAS, rank=1, optimized=not faulty)
