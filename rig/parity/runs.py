"""What the traces of a run show by themselves, and the distance between two sketches."""

import pickle
from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from rig.parity import shards
from rig.parity.modules import Side
from rig.parity.shards import Run
from rig.store.traces import Array, StepTrace


def is_fed(run: Run) -> bool:
    """Whether a replay can supply its samples: from a data loader, variables, or draws that differ by rank."""
    return bool(run[0].samples or run[0].variables) or any(each.draws != run[0].draws for each in run)


def divides_its_batches(run: Run) -> bool:
    """Whether all ranks load the same batches, and each gives its model another part of them."""
    first, *others = run
    same = bool(others and first.first_batches) and all(each.first_batches == first.first_batches for each in others)
    ids = [
        [v.tobytes() for b in each.steps[0].micro_batches for v in b.inputs.values() if v.dtype.kind == "i"]
        for each in run
    ]
    sizes = {len(value) for batch in first.steps[0].micro_batches for value in batch.inputs.values()}
    # Noise of a rank's own changes neither integers nor the number of samples.
    return same and (any(each != ids[0] for each in ids) or sizes.isdisjoint(first.batch_sizes.values()))


def reuses_batches(run: Run) -> bool:
    """Whether one loaded batch serves several backward passes, as in a GAN, or if the script cuts it into chunks."""
    passes = accumulate(len(each.micro_batches) for each in run[0].steps)
    return any(0 < step.batches < count for step, count in zip(run[0].steps, passes, strict=True))


def may_stack_views(run: Run) -> bool:
    """Whether a random draw has several rows for each sample of a loaded batch."""
    shapes = (pickle.loads(each[0]).shape for each in run[0].draws.values())
    sizes = set(run[0].batch_sizes.values())
    return any(shape[0] > size > 1 and not shape[0] % size for shape in shapes if shape for size in sizes)


def needs_other_batches(recorded: Run, first: StepTrace) -> bool:
    """Whether a replay with this first step read the samples of more, or fewer, than one recorded step."""
    own = recorded[0].steps[0]
    if reuses_batches(recorded) and first.batches == own.batches:
        return False
    return is_fed(recorded) and len(first.micro_batches) != len(own.micro_batches)


def distance(got: Array, want: Array) -> float:
    """An estimate of the norm of the difference. A few projections can be far too low; the norms are a lower bound."""
    with np.errstate(invalid="ignore"):
        return float(np.maximum(np.sqrt(np.mean((got[:-1] - want[:-1]) ** 2)), abs(got[-1] - want[-1])))


def unequal(got: Mapping[str, Array | None], want: Mapping[str, Array | None], relative: float) -> list[str]:
    """The names that both have, and whose sketches differ by more than this share of the norm."""
    pairs = ((name, x, y) for name, x in got.items() if x is not None and (y := want.get(name)) is not None)
    return [
        name
        for name, x, y in pairs
        if not (np.array_equal(x, y, equal_nan=True) or distance(x, y) <= relative * min(x[-1], y[-1]))
    ]


def are_equal(left: Array | None, right: Array | None) -> bool:
    if left is None or right is None:
        return left is right
    if np.isfinite(left).all() != np.isfinite(right).all():
        return False
    return not distance(left, right) > 1e-7 * left[-1]  # a hand-written sum may run in another order on each rank


def differing(run: Run, step: int, part: str) -> set[str]:
    """The tensors on which the ranks disagree."""
    first, *others = (getattr(each.steps[step], part) for each in run if step < len(each.steps))
    return {name for other in others for name in first | other if not are_equal(first.get(name), other.get(name))}


def repeats_its_gradients(run: Run) -> bool:
    """Whether all of its steps, and at least two, have the same gradients."""
    first, *later = (
        {name: each for name, each in (step.gradients | step.unclipped).items() if each is not None}
        for step in run[0].steps
    )
    allowed = max(1e-4, *run[0].epsilons.values()) * sum(each[-1] for each in first.values())
    return bool(later) and all(
        own.keys() == first.keys() and sum(distance(own[name], first[name]) for name in own) <= allowed for own in later
    )


def side_of(run: Run, step: int) -> Side:
    run = shards.data_ranks(run)
    return Side([batch for each in run for batch in each.steps[step].micro_batches], len(run))
