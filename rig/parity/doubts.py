"""The reasons for which two healthy runs can differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import numpy as np
from msgspec.structs import replace

from rig.parity import samples, shards
from rig.parity.runs import differing, is_fed, side_of
from rig.parity.shards import Run
from rig.parity.unreduced import compared_by_update
from rig.report.wording import listed
from rig.store.traces import Array, Place, StepTrace


def doubt_of_step(got: Run, want: Run, step: int, same: bool) -> str | None:
    """Why a healthy step could differ. A doubt withdraws a mismatch, and never a match.

    `same`: the runs are known to have had the same samples.
    """
    steps = [each.steps[step] for each in (*got, *want)]
    same = same or _same_samples(got, want, step)
    # A batch of another size also spoils the replay of draws. Then the advice below is the useful reason.
    if (same or is_fed(got)) and (doubts := [doubt for each in steps for doubt in each.doubts]):
        return doubts[0]
    gradients = differing(got, step, "gradients") - compared_by_update(got, want)
    if local := sorted(differing(got, step, "weights") | gradients):
        return f"the ranks differ in {listed(local, 1)}, and one process has only one copy"
    if in_one := sorted(steps[0].gradients.keys() ^ steps[-1].gradients.keys()):
        return f"only one of the runs trains {listed(in_one, 1)}"
    if any(each.random_states != steps[0].random_states for each in steps):
        return "the step draws random numbers that cannot be replayed, such as NumPy's"
    if not same:
        if got[0].variables:
            return "the runs' models did not see the same samples"
        if is_fed(got):
            return "the model's inputs depend on which samples share a batch, or do not all come from a DataLoader"
        return (
            "the runs' models did not see the same samples, and they do not come from a DataLoader; if one process "
            "lacks the global batch, give it that with --parity-args"
        )
    return None


def lacks_samples(got: Run, want: Run) -> bool:
    """Whether `want` had other samples in a way that the variables of the training loop may remedy.

    Loaded samples that the script combines are left out: the result would not be what one process makes of them.
    """
    for step in range(min(len(each.steps) for each in (*got, *want))):
        steps = [each.steps[step] for each in (*got, *want)]
        by_chance = any(each.doubts or each.random_states != steps[0].random_states for each in steps)
        if (by_chance or not got[0].samples) and not _same_samples(got, want, step):
            return True
    return False


def private_steps(mirrored: Run) -> dict[int, str]:
    """The steps at which ranks that got the same batch computed something else, each with the reason."""
    advice = "so it depends on something of the rank's own, such as a private random generator"
    by_step = zip(*(each.steps for each in shards.data_ranks(mirrored)), strict=False)
    found = (next(_differences(steps, gathers=mirrored[0].gathers), None) for steps in by_step)
    return {step: f"on the same batch, {what} differs by rank, {advice}" for step, what in enumerate(found) if what}


def _differences(steps: Sequence[StepTrace], *, gathers: bool) -> Iterator[str]:
    for first, *others in zip(*(each.micro_batches for each in steps), strict=False):
        for other in others:
            for key, output in first.outputs.items():
                if not _is_close(output, other.outputs.get(key, output)):
                    yield key[0] or "the model"
            # After a gather, the loss is meant to depend on the rank: it picks the rank's own samples.
            if not math.isclose(first.loss, other.loss, rel_tol=1e-4) and not gathers:
                yield "the loss"


def _is_close(left: Array, right: Array) -> bool:
    return left.shape == right.shape and not np.linalg.norm(left - right) > 1e-5 * np.linalg.norm(left)


def with_doubts(run: Run, doubts: Mapping[int, str]) -> Run:
    steps = [replace(each, doubts=[doubts[n]]) if n in doubts else each for n, each in enumerate(run[0].steps)]
    return [replace(run[0], steps=steps), *run[1:]]


def doubt_of_tensor(got: Run, want: Run, step: int, name: str) -> str | None:
    """Why this tensor alone could differ in a healthy run."""
    if doubt := got[0].doubts.get(name) or want[0].doubts.get(name):
        return f"{name} differs, but {doubt}"
    if (name in got[0].fused) != (name in want[0].fused):
        return f"{name} differs, but only one of the runs updates it in a fused kernel, which shows no gradient"
    if name in got[0].rounded and name in compared_by_update(got, want):
        return f"the update of {name} differs, but its optimizer computes in bf16"
    return None


def doubt_of_sharding(got: Run, want: Run, step: int) -> str | None:
    if mesh := next((each.mesh for each in (*got, *want) if each.mesh), None):
        return (
            f"one process still asks for a mesh of shape {list(mesh)}, and may use those sizes elsewhere; derive them "
            "from the world size, or set them to 1 with --parity-args"
        )
    ours, theirs = (run[0].steps[step] for run in (got, want))
    if (fused := got[0].fused or want[0].fused) and max(len(ours.micro_batches), len(theirs.micro_batches)) > 1:
        alike = got[0].fused == want[0].fused and all(ours.settings.get(n) == theirs.settings.get(n) for n in fused)
        x, y = ([list(each.steps[step].micro_batches) for each in shards.data_ranks(run)] for run in (got, want))
        passes = zip_longest(zip(*x, strict=False), zip(*y, strict=False), fillvalue=())
        if not (alike and all(a and b and samples.are_same(a, b, is_fed(got)) for a, b in passes)):
            return "fused tables change in each backward pass, and the runs' passes have other samples or another rate"
    return None


def guessed_tensors(got: Run, want: Run) -> set[str]:
    """Those that the rig has put together or renamed."""
    if [each.places for each in got if each.places] == [each.places for each in want if each.places]:
        return set()
    places = [item for each in (*got, *want) for item in each.places.items()]
    return {place.name for name, place in places if place.name and place != Place(name=name)}


def _same_samples(got: Run, want: Run, step: int) -> bool:
    """A step without inputs of its own, like a generator's in a GAN, works on the results of the step before."""
    while step and is_fed(got) and not any(each.inputs for run in (got, want) for each in side_of(run, step).batches):
        step -= 1
    if samples.are_same(side_of(got, step).batches, side_of(want, step).batches, is_fed(got)):
        return True
    every = ([batch for each in run for batch in each.steps[step].micro_batches] for run in (got, want))
    return shards.is_by_hand([*got, *want]) and samples.have_same_rows(*every)
