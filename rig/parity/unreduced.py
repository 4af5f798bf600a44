"""Finds the parameters whose gradients are meant to differ by rank when the optimizer gets them."""

from collections.abc import Mapping

from rig.parity.runs import are_equal, differing, distance
from rig.parity.shards import Run
from rig.store.traces import Array

_OF_THE_GAP = 0.02  # a combination that moves rank 0 by less than this share of the ranks' distance has not moved it


def unreduced(recorded: Run) -> list[str]:
    """No one gradient stands for the ranks', so a replay must keep its own, and says so in `Trace.by_update`.

    Never ask it of a replay: ranks that are given the recorded gradients keep equal weights, whatever they reduce.
    """
    return sorted(differing(recorded, 0, "gradients") if is_local_sgd(recorded) else _reduced_in_step(recorded))


def compared_by_update(got: Run, want: Run) -> set[str]:
    return {*got[0].by_update, *want[0].by_update}


def is_local_sgd(run: Run) -> bool:
    """Whether the ranks start alike, share no gradient, diverge, and have all become equal again at a later step."""
    if not _are_replicas(run):
        return False
    trained = {name for name, each in run[0].steps[0].gradients.items() if each is not None and each[-1]}
    meets = _meetings(run)
    combined = bool(meets) and all(_are_combined(run, step) for step in meets)
    return combined and not differing(run, 0, "weights") and trained <= differing(run, 0, "gradients")


def taken_from_first_rank(recorded: Run, mirrored: Run) -> list[str]:
    """The parameters that meet, under local SGD, at the values which rank 0's batches alone give them.

    This finds a broadcast inside the optimizer's step, or ahead of an outer optimizer, which the recording hides.
    """
    found = set()
    for step in (each for each in _meetings(recorded) if each < len(mirrored[0].steps)):
        first, *others = (each.steps[step - 1].weights for each in recorded)
        now, alone = (run[0].steps[step].weights for run in (recorded, mirrored))
        for name in differing(recorded, step - 1, "weights").intersection(now, alone, first, *others):
            if distance(now[name], alone[name]) <= _OF_THE_GAP * max(distance(first[name], e[name]) for e in others):
                found.add(name)
    return sorted(found)


def _meetings(run: Run) -> list[int]:
    """The steps that begin with equal weights, after one that did not."""
    apart = [bool(differing(run, step, "weights")) for step in range(min(len(each.steps) for each in run))]
    return [step for step in range(1, len(apart)) if apart[step - 1] and not apart[step]]


def _are_combined(run: Run, step: int) -> bool:
    """To take one rank's weights, or earlier ones, also makes the ranks equal, but discards their training."""
    stepped, apart = run[0].steps[step - 1].stepped, differing(run, step - 1, "stepped")
    earlier: list[Mapping[str, Array | None]] = [own.weights for each in run for own in each.steps[:step]]
    earlier += [{name: each.steps[step - 1].stepped.get(name) for name in apart} for each in run]
    now = run[0].steps[step].weights
    return bool(stepped) and not any(are_equal(now.get(name), each.get(name)) for name in stepped for each in earlier)


def _reduced_in_step(run: Run) -> set[str]:
    """The gradient differs, and the weights never do, not even directly after the optimizer's last step."""
    if not _are_replicas(run):
        return set()
    steps, last = range(len(run[0].steps)), run[0].last_weights
    local, apart = ({name for step in steps for name in differing(run, step, p)} for p in ("gradients", "weights"))
    optimized = ({name for step in each.steps for name in step.gradients} for each in run)
    names = (local - apart - run[0].sharded.keys()).intersection(last, *optimized)
    return {name for name in names if all(are_equal(last[name], each.last_weights.get(name)) for each in run)}


def _are_replicas(run: Run) -> bool:
    return len(run) > 1 and all(each.steps and not each.manual for each in run)
